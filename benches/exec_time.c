/* Prints the mean time of starting /bin/true and waiting for it. */
#include <spawn.h>
#include <stdio.h>
#include <sys/wait.h>
#include <time.h>

extern char **environ;

int main(void) {
    enum { STARTS = 60 };
    char *args[] = {"/bin/true", NULL};
    struct timespec start, end;
    clock_gettime(CLOCK_MONOTONIC, &start);
    for (int count = 0; count < STARTS; count++) {
        pid_t child;
        int status;
        if (posix_spawn(&child, args[0], NULL, NULL, args, environ) || waitpid(child, &status, 0) < 0 || status) return 1;
    }
    clock_gettime(CLOCK_MONOTONIC, &end);
    printf("{\"ns_per_exec\": %.0f}\n", ((end.tv_sec - start.tv_sec) * 1e9 + end.tv_nsec - start.tv_nsec) / STARTS);
    return 0;
}
