/* Measures from inside a container. Each line of input is a job, and each line of output its result.
 *
 *   read COUNT PATH                  seconds for each open, read and close
 *   run COUNT PROGRAM ARGUMENT...    seconds for each run
 *   pause 1 PATH                     the longest read, until a further line comes
 */
#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static int try_read(const char *path) {
    char value[4096];
    int fd = open(path, O_RDONLY);
    int failed = fd < 0 || read(fd, value, sizeof value) < 0;
    close(fd);
    return failed;
}

static int do_read(char **words) { return try_read(words[0]); }

static int do_run(char **words) {
    pid_t pid;
    int status;
    posix_spawn_file_actions_t quiet;
    posix_spawn_file_actions_init(&quiet);
    for (int fd = 0; fd < 3; fd++)
        posix_spawn_file_actions_addopen(&quiet, fd, "/dev/null", O_RDWR, 0);
    int failed = posix_spawn(&pid, words[0], &quiet, NULL, words, environ) || waitpid(pid, &status, 0) < 0;
    posix_spawn_file_actions_destroy(&quiet);
    return failed || status;
}

static double longest_read(const char *path) {
    struct pollfd input = {.events = POLLIN};
    double longest = 0;
    puts("0");
    do {
        double start = now();
        if (try_read(path))
            err(1, "%s", path);
        if (now() - start > longest)
            longest = now() - start;
    } while (!poll(&input, 1, 1));
    getchar();
    return longest;
}

static double each(int (*call)(char **), int count, char **words) {
    double start = now();
    for (int done = 0; done < count; done++)
        if (call(words))
            err(1, "%s failed", words[0]);
    return (now() - start) / count;
}

int main(void) {
    char line[4096], *words[32];
    setlinebuf(stdout);
    puts("0");
    while (fgets(line, sizeof line, stdin)) {
        char *job = strtok(line, " \n");
        int count = atoi(strtok(NULL, " \n"));
        for (int n = 0; (words[n] = strtok(NULL, " \n")); n++)
            ;
        printf("%.12f\n", !strcmp(job, "read")  ? each(do_read, count, words)
                          : !strcmp(job, "run") ? each(do_run, count, words)
                                                : longest_read(words[0]));
    }
}
