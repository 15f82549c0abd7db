/* Loads each library of a comma-separated list RTLD_LOCAL, as Python loads a module. Then it runs
 * the `main` of each with the other arguments, unloads them all, and does it all once more. */
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

int main(int count, char **words) {
    char *paths[8];
    void *libraries[8];
    int length = 0;
    for (char *path = strtok(words[1], ","); path; path = strtok(NULL, ",")) paths[length++] = path;
    for (int round = 0; round < 2; round++) {
        for (int i = 0; i < length; i++)
            if (!(libraries[i] = dlopen(paths[i], RTLD_NOW | RTLD_LOCAL))) return fprintf(stderr, "%s\n", dlerror()), 1;
        for (int i = 0; i < length; i++)
            if (((int (*)(int, char **))dlsym(libraries[i], "main"))(count - 1, words + 1)) return 1;
        for (int i = 0; i < length; i++) dlclose(libraries[i]);
    }
    return 0;
}
