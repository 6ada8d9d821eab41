/*
 * reader STOP OP:PATH...: repeats the operations until the file STOP exists. Then it prints each distinct
 * outcome as OP:PATH, a count and the result, with tabs between them. It leaves the emulated CPU some time
 * between rounds, except while the file /tmp/hurry exists.
 *
 *   read: open, read and close    held: read a file that stays open    list: a folder's names    stat: lstat
 *
 * It is not ended by a signal, because a signal would also free it from a request that hangs.
 */
#define _GNU_SOURCE
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { MAX_OUTCOMES = 1024, MAX_RESULT = 8192 };

static struct { const char *operation; char *result; long count; } outcomes[MAX_OUTCOMES];
static int used;

static void tally(const char *operation, const char *result)
{
	int i = 0;

	while (i < used && (outcomes[i].operation != operation || strcmp(outcomes[i].result, result)))
		i++;
	if (i == MAX_OUTCOMES)
		abort();
	if (i == used) {
		outcomes[used].operation = operation;
		outcomes[used++].result = strdup(result);
	}
	outcomes[i].count++;
}

/* Each of these fills `result` and returns 0, or returns an errno. */

static int read_value(int fd, char *result)
{
	ssize_t size = pread(fd, result, MAX_RESULT - 1, 0);

	if (size < 0)
		return errno;
	if (size && result[size - 1] == '\n')
		size--;
	result[size] = 0;
	while (size--)
		if (result[size] < ' ')
			result[size] = '?';
	return 0;
}

static int read_file(const char *path, char *result)
{
	int error, fd = open(path, O_RDONLY);

	if (fd < 0)
		return errno;
	error = read_value(fd, result);
	return close(fd) ? errno : error;
}

static int list(const char *path, char *result)
{
	struct dirent **entries;
	int count = scandir(path, &entries, NULL, alphasort), size = 0;

	if (count < 0)
		return errno;
	for (int i = 0; i < count; i++) {
		if (entries[i]->d_name[0] != '.' && size < MAX_RESULT)
			size += snprintf(result + size, MAX_RESULT - size, size ? " %s" : "%s", entries[i]->d_name);
		free(entries[i]);
	}
	free(entries);
	return 0;
}

static int look_up(const char *path, char *result)
{
	struct stat status;

	strcpy(result, "exists");
	return lstat(path, &status) ? errno : 0;
}

int main(int argc, char **argv)
{
	int held[argc], last = 0;

	for (long round = 0; !last; round++) {
		last = access(argv[1], F_OK) == 0;
		for (int i = 2; i < argc; i++) {
			const char *path = argv[i] + strlen("read:");
			char result[MAX_RESULT] = "";
			int error;

			if (!strncmp(argv[i], "held:", 5)) {
				if (!round)
					held[i] = open(path, O_RDONLY);
				error = read_value(held[i], result);
			} else if (!strncmp(argv[i], "read:", 5)) {
				error = read_file(path, result);
			} else if (!strncmp(argv[i], "list:", 5)) {
				error = list(path, result);
			} else if (!strncmp(argv[i], "stat:", 5)) {
				error = look_up(path, result);
			} else {
				abort();
			}
			tally(argv[i], error ? strerrorname_np(error) : result);
		}
		if (!round)
			fputs("ready\n", stderr);
		for (int i = 0; i < 10 && !last && access("/tmp/hurry", F_OK); i++)
			usleep(30000);
	}
	for (int i = 0; i < used; i++)
		printf("%s\t%ld\t%s\n", outcomes[i].operation, outcomes[i].count, outcomes[i].result);
	return 0;
}
