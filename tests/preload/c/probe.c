/* Calls each function that its arguments name, as a program does that finds one by dlsym and takes
 * it for a sign of a GPU runtime. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>

int main(int count, char **names) {
    for (int i = 1; i < count; i++) {
        long room[512] = {0};
        int (*function)(void *, void *, void *, void *, void *) = dlsym(RTLD_DEFAULT, names[i]);
        printf("%s %d\n", names[i], function(room, room, room, room, room));
    }
    return 0;
}
