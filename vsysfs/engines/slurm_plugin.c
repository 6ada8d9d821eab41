/* The SPANK plugin that gives each Slurm step a view. It makes the step's mount namespace and asks the
 * daemon, which decides everything: see frontends/slurm.py, which also describes the two files below.
 *
 * slurmstepd forks a "holder" that lives as long as the step, and is the view's process. The tasks join its
 * namespace while they are root. Slurm fixes a task's device cgroup and variables only after that, so each
 * task reports them later, as the user, and then waits while the holder asks. To save time the holder also
 * asks once before that, with the step's own report, which often suffices to mount the view.
 *
 * Arguments in plugstack.conf: runtime-dir=DIR on-error=fail|skip
 */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <limits.h>
#include <link.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

/* What we use of <slurm/spank.h>, which few nodes have. It is the same from Slurm 21.08 to 26.05. */
typedef struct spank_handle *spank_t;
enum { S_JOB_UID = 0, S_JOB_ID = 2, S_JOB_STEPID = 3, S_JOB_LOCAL_TASK_COUNT = 6, S_TASK_ID = 11 };
int spank_remote(spank_t);
int spank_get_item(spank_t, int item, ...);
int spank_getenv(spank_t, const char *name, char *value, int size);
int spank_setenv(spank_t, const char *name, const char *value, int overwrite);
void slurm_error(const char *format, ...);
/* Returns the value of any plugin's option. It is Slurm's own and not in that header, so it may go away. The
 * variable in which srun also passes an option would not do, because --export drops it. */
__attribute__((weak)) char *spank_option_get(char *name);
#define EXTERN_STEP 0xfffffffc /* which has no tasks */

enum { PIDFD_SEND_SIGNAL = 424, PIDFD_OPEN = 434, CLOSE_RANGE = 436, FACCESSAT2 = 439 };
enum { FOREVER = -1, RESTART_SECONDS = 3, PICK_UP_SECONDS = 13, WORK_SECONDS = 100, TASK_SECONDS = 30 };

const char plugin_name[] = "vsysfs", plugin_type[] = "spank";
unsigned plugin_version;
char vsysfs_stamp[] = "stamped for Slurm 00.00"; /* `vsysfs install` writes the release into the binary */

/* The daemon needs no other variables, and those may hold secrets. The user sets them, so each is cut short. */
enum { VALUE_BYTES = 4096 };
static const char *const REPORTED[] = {
    "SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_JOB_GPUS", "SLURM_STEP_GPUS", "SLURM_GPUS_ON_NODE", "SLURM_JOB_NICS",
    "SLURM_STEP_NICS", "SLURMD_NODENAME", "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES",
    "GPU_DEVICE_ORDINAL", "ZE_AFFINITY_MASK", "OMPI_MCA_btl_openib_if_include", "SYSTEMD_DEVICE_VERIFY_SYSFS",
    "APPTAINER_MOUNT", "SINGULARITY_MOUNT", "ZE_FLAT_DEVICE_HIERARCHY", "NCCL_IB_HCA", "UCX_NET_DEVICES",
    "MELLANOX_VISIBLE_DEVICES", "VSYSFS_PROLOG", "FI_PROVIDER", "I_MPI_OFI_PROVIDER", "XDG_RUNTIME_DIR",
    "PYXIS_CONTAINER_NAME", NULL};
static const char *const COVERED[] = {"/sys", "/dev", "/proc"};
/* Folders of /dev with no node of ours. Some are large, and users may fill others. */
static const char *const NOT_SEARCHED[] = {"block", "char", "cpu", "hugepages", "mqueue", "pts", "shm", NULL};

static unsigned stamped_version;
static uint32_t job, step, tasks, tasks_ended;
static uid_t uid;
static char trouble[200];          /* why the daemon cannot be asked, or empty */
static int holder = -1;            /* a pidfd */
static int reports, answer;        /* the files in memory that the daemon reads and writes */
static int to_holder[2];           /* a pipe: the first task's pid, and then a byte for each report */
static int has_namespace, has_answer; /* events that the holder sets, and nobody clears */
static char holders_namespace[40];
static char working_folder[PATH_MAX]; /* a task's, which it loses by joining that namespace */
static FILE *report;

/* Slurm does not load a plugin of another release, and steps would then run unfiltered whatever on-error says.
 * So claim the release of a plugin that Slurm has loaded already. If we were installed for another release, we
 * make no view, but report that and follow on-error. */
__attribute__((constructor)) static void take_version(void) {
    unsigned major = 0, minor = 0;
    sscanf(vsysfs_stamp, "stamped for Slurm %u.%u", &major, &minor);
    plugin_version = stamped_version = major << 16 | minor << 8;
    const unsigned *version = NULL; /* at the latest our own, which was loaded last */
    for (struct link_map *loaded = _r_debug.r_map; loaded && !version; loaded = loaded->l_next) {
        void *library = dlopen(loaded->l_name, RTLD_LAZY | RTLD_NOLOAD);
        if (library && (version = dlsym(library, "plugin_version")))
            plugin_version = *version & 0xffff00;
        if (library)
            dlclose(library);
    }
}

static const char *argument(int argc, char **argv, const char *prefix, const char *otherwise) {
    for (int i = 0; i < argc; i++)
        if (!strncmp(argv[i], prefix, strlen(prefix)))
            return argv[i] + strlen(prefix);
    return otherwise;
}

/* Returns whether `fd` became readable, before the time was up or the holder died. */
static int wait_for(int fd, int seconds) {
    struct pollfd fds[] = {{.fd = fd, .events = POLLIN}, {.fd = holder, .events = POLLIN}};
    while (poll(fds, 2, seconds * 1000) < 0 && errno == EINTR)
        continue;
    return fds[0].revents != 0;
}

/* ---- Reports ---- */

static int is_searched(const char *folder) {
    for (const char *const *name = NOT_SEARCHED; *name; name++)
        if (!strcmp(folder, *name))
            return 0;
    return folder[0] != '.';
}

static int report_node(const char *path, const struct stat *status, int type, struct FTW *place) {
    const char *name = path + place->base;
    if (type == FTW_D && (place->level > 1 || !is_searched(name)))
        return FTW_SKIP_SUBTREE;
    if (type == FTW_F && S_ISCHR(status->st_mode) && strncmp(name, "tty", 3)) {
        /* This asks the device cgroup too, and does not wake the device. An old glibc would only guess. */
        int denied = syscall(FACCESSAT2, AT_FDCWD, path, R_OK | W_OK, AT_EACCESS);
        fprintf(report, "%s %ju%c", denied ? "denied" : "opens", (uintmax_t)status->st_rdev, 0);
    }
    return FTW_CONTINUE;
}

/* Appends the report of a task, or with -1 that of the step, in one write. */
static void write_report(spank_t spank, int task) {
    char *text, value[VALUE_BYTES + 1];
    size_t size;
    struct stat namespace;
    if (!(report = open_memstream(&text, &size)))
        return;
    fprintf(report, "task %d%c", task, 0);
    for (const char *const *name = REPORTED; *name; name++) {
        *value = 0;
        if (!spank_getenv(spank, *name, value, sizeof value) || *value) /* it also fails if it has cut the value */
            fprintf(report, "variable %s=%s%c", *name, value, 0);
    }
    const char *container = task < 0 && spank_option_get ? spank_option_get("container-name") : NULL;
    if (container)
        fprintf(report, "container %.*s%c", VALUE_BYTES, container, 0);
    if (task >= 0 && !stat("/proc/self/ns/mnt", &namespace))
        fprintf(report, "namespace %ju%c", (uintmax_t)namespace.st_ino, 0);
    nftw("/dev", report_node, 4, FTW_PHYS | FTW_ACTIONRETVAL);
    fclose(report);
    if (write(reports, text, size) < 0)
        slurm_error("vsysfs: cannot report to the daemon: %m");
    free(text);
}

/* ---- The holder ---- */

/* Lets the tasks go on. The holder stays even after an error, for a view that is mounted would die with it. */
__attribute__((noreturn)) static void stay(void) {
    eventfd_write(has_answer, 1);
    for (;;)
        pause();
}

__attribute__((noreturn)) static void give_up(const char *what, const char *where, const char *why) {
    dprintf(answer, "error %s%s (%s)%c", what, where, why, 0);
    if (!wait_for(has_namespace, 0))
        _exit(1); /* which ends the tasks' wait for it */
    stay();
}

/* Asks once, in the format of base/channel.py. Returns 0 if there is an answer, or else an errno. */
static int ask(const char *folder, uint32_t reported_tasks) {
    char reply[2000];
    struct sockaddr_un address = {AF_UNIX, "control.sock"}; /* which holds only 108 bytes, hence the chdir */
    int daemon = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0);
    if (chdir(folder) || connect(daemon, (struct sockaddr *)&address, sizeof address) || chdir("/")) {
        int error = errno;
        close(daemon);
        return error;
    }
    char text[PATH_MAX + 200];
    const char *config = getenv("SLURM_CONF"); /* slurmd's, and not the job's */
    int is_plain = config && strlen(config) < PATH_MAX && !strpbrk(config, "\"\\");
    int length = sprintf(text + 4, "{\"op\":\"step\",\"job\":%u,\"step\":%u,\"uid\":%u,\"tasks\":%u,"
                         "\"config\":\"%s\"}", job, step, uid, reported_tasks, is_plain ? config : "");
    memcpy(text, &(uint32_t){htonl(length)}, 4);
    int fds[] = {syscall(PIDFD_OPEN, getpid(), 0), reports, answer};
    union { struct cmsghdr header; char bytes[CMSG_SPACE(sizeof fds)]; } rights = {
        .header = {.cmsg_len = CMSG_LEN(sizeof fds), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS}};
    memcpy(CMSG_DATA(&rights.header), fds, sizeof fds);
    struct iovec data = {text, 4 + length};
    struct msghdr message = {.msg_iov = &data, .msg_iovlen = 1, .msg_control = &rights, .msg_controllen = sizeof rights};
    sendmsg(daemon, &message, MSG_NOSIGNAL);

    ssize_t size = 0, more;
    int is_awake;
    while ((is_awake = wait_for(daemon, size ? WORK_SECONDS : PICK_UP_SECONDS)) &&
           (more = read(daemon, reply + size, sizeof reply - 1 - size)) > 0)
        size += more;
    reply[size] = 0;
    close(daemon); /* so that a daemon that wakes later does not take the request up */
    close(fds[0]);
    if (!is_awake)
        give_up("no daemon answers in ", folder, "it hangs");
    if (lseek(answer, 0, SEEK_END) > 0)
        return 0;
    char *refusal = memmem(reply, size, "{\"error\": \"", 11); /* as from a release that knows no steps */
    if (refusal)
        give_up("the daemon cannot serve steps in ", folder, strtok(refusal + 11, "\""));
    return ECONNRESET;
}

/* Copies the namespace that the tasks start in, which may be the job's own. What a job mounts elsewhere than
 * in the folders that a view covers still reaches its other steps. */
static void make_namespace(void) {
    pid_t first;
    if (read(to_holder[0], &first, sizeof first) != sizeof first)
        _exit(1);
    int task = syscall(PIDFD_OPEN, first, 0);
    if (task < 0 || setns(task, CLONE_NEWNS) || unshare(CLONE_NEWNS))
        give_up("cannot make a mount namespace", "", strerror(errno));
    for (int i = 0; i < 3; i++)
        if (mount(NULL, COVERED[i], NULL, MS_REC | MS_SLAVE, NULL))
            give_up("cannot part the step's mounts from the node's in ", COVERED[i], strerror(errno));
    eventfd_write(has_namespace, 1);
}

/* slurmd and srun wait for the other ends of slurmstepd's pipes and sockets to close. */
static void close_slurms_files(void) {
    const int ours[] = {reports, answer, to_holder[0], has_namespace, has_answer};
    int highest = 0;
    for (int i = 0; i < 5; i++)
        highest = ours[i] > highest ? ours[i] : highest;
    for (int fd = 0; fd < highest; fd++)
        if (fd != ours[0] && fd != ours[1] && fd != ours[2] && fd != ours[3] && fd != ours[4])
            close(fd);
    syscall(CLOSE_RANGE, highest + 1, INT_MAX, 0);
}

__attribute__((noreturn)) static void hold(pid_t parent, const char *folder) {
    sigset_t all;
    sigfillset(&all);
    sigprocmask(SIG_SETMASK, &all, NULL); /* Slurm signals every process of a step */
    prctl(PR_SET_NAME, "vsysfs-step");
    if (prctl(PR_SET_PDEATHSIG, SIGKILL) || getppid() != parent)
        _exit(1);
    close_slurms_files();

    make_namespace();
    int is_answered = ask(folder, 0) == 0;
    char byte;
    for (uint32_t n = 0; n < tasks; n++)
        if (!wait_for(to_holder[0], n ? TASK_SECONDS : FOREVER) || read(to_holder[0], &byte, 1) != 1)
            give_up("a task did not start", "", "it sent no report");
    for (int tries = 0, hang_ups = 0, error; !is_answered && (error = ask(folder, tasks)); tries++) {
        if (error == ECONNRESET && hang_ups++ < 3) /* its worker died, and the next gets a full wait */
            tries = 0;
        if (tries == RESTART_SECONDS * 20)
            give_up("no daemon answers in ", folder, strerror(error));
        usleep(50000);
    }
    stay();
}

/* ---- Slurm's calls, in their order. A call that fails can drain the node, so none does. ---- */

int slurm_spank_init(spank_t spank, int argc, char **argv) {
    if (spank_remote(spank) != 1)
        return 0;
    if (plugin_version != stamped_version) {
        snprintf(trouble, sizeof trouble, "the plugin is %s, and this is %u.%02u; run `vsysfs install slurm`",
                 vsysfs_stamp, plugin_version >> 16, plugin_version >> 8 & 255);
        return 0;
    }
    spank_get_item(spank, S_JOB_UID, &uid);
    spank_get_item(spank, S_JOB_ID, &job);
    spank_get_item(spank, S_JOB_STEPID, &step);
    spank_get_item(spank, S_JOB_LOCAL_TASK_COUNT, &tasks);
    if (step == EXTERN_STEP)
        return 0;
    pid_t parent = getpid(), child = -1;
    if ((reports = memfd_create("reports", MFD_CLOEXEC)) >= 0 && !fcntl(reports, F_SETFL, O_APPEND) &&
        (answer = memfd_create("answer", MFD_CLOEXEC)) >= 0 && !pipe2(to_holder, O_CLOEXEC) &&
        (has_namespace = eventfd(0, EFD_CLOEXEC)) >= 0 && (has_answer = eventfd(0, EFD_CLOEXEC)) >= 0)
        child = fork();
    if (child == 0)
        hold(parent, argument(argc, argv, "runtime-dir=", "/run/vsysfs"));
    sprintf(holders_namespace, "/proc/%d/ns/mnt", child);
    if (child < 0 || (holder = syscall(PIDFD_OPEN, child, 0)) < 0)
        snprintf(trouble, sizeof trouble, "cannot start the step's holder (%m)");
    return 0;
}

/* slurmstepd has the job's or the step's device cgroup by now, and acts as the user. */
int slurm_spank_user_init(spank_t spank, int argc, char **argv) {
    if (holder >= 0)
        write_report(spank, -1);
    return 0;
}

int slurm_spank_task_init_privileged(spank_t spank, int argc, char **argv) {
    int task = 0;
    pid_t pid = getpid();
    if (holder < 0 || spank_get_item(spank, S_TASK_ID, &task))
        return 0;
    if (task == 0 && write(to_holder[1], &pid, sizeof pid) < 0)
        return 0;
    if (!getcwd(working_folder, sizeof working_folder))
        *working_folder = 0;
    /* The daemon notices a task that has not joined. */
    if (wait_for(has_namespace, TASK_SECONDS))
        setns(holder, CLONE_NEWNS);
    return 0;
}

/* Joining the namespace moved the task to /. Slurm has moved it back already, except under `srun --no-allocate`.
 * This runs as the user, because root may be unable to enter the folder. */
static void return_to_working_folder(void) {
    char now[sizeof "/"]; /* any other folder is too long for it */
    if (*working_folder && getcwd(now, sizeof now) && chdir(working_folder))
        slurm_error("vsysfs: warning: cannot return to %s, so the task starts in /: %m", working_folder);
}

/* A task that started in one of these folders is still in the real one, below the view's mounts. */
static void enter_working_folder_anew(void) {
    char now[PATH_MAX];
    for (int i = 0; i < 3 && getcwd(now, sizeof now); i++)
        if (!strncmp(now, COVERED[i], strlen(COVERED[i])) && !chdir(now))
            return;
}

/* Says why the step has no view, and ends the task unless it may start. Only the node's first task prints. */
static void go_without_view(const char *cause, int may_start, int task) {
    if (task == 0)
        slurm_error(may_start ? "vsysfs: this step starts with an unfiltered /sys: %s"
                              : "vsysfs: this step cannot start: %s", cause);
    if (!may_start)
        _exit(1);
}

int slurm_spank_task_init(spank_t spank, int argc, char **argv) {
    int task = 0, skips = !strcmp(argument(argc, argv, "on-error=", "skip"), "skip");
    if (*trouble)
        go_without_view(trouble, skips, 0);
    if (holder < 0)
        return 0;
    return_to_working_folder();
    spank_get_item(spank, S_TASK_ID, &task);
    write_report(spank, task);
    if (write(to_holder[1], "", 1) == 1)
        wait_for(has_answer, FOREVER);

    struct stat status;
    char *text = fstat(answer, &status) ? NULL : calloc(status.st_size + 1, 1);
    ssize_t size = text ? pread(answer, text, status.st_size, 0) : 0;
    if (size <= 0)
        go_without_view("the step's holder was killed", skips, task);
    for (char *line = text, *next; line < text + size; line = next) {
        int whose, start = 0;
        char name[64];
        next = line + strlen(line) + 1;
        if (!strncmp(line, "error ", 6))
            go_without_view(line + 6, skips, task);
        else if (!strncmp(line, "refused ", 8))
            go_without_view(line + 8, 0, task);
        else if (sscanf(line, "set %d %63[^=]=%n", &whose, name, &start) == 2 && whose == task)
            spank_setenv(spank, name, line + start, 1);
        else if (sscanf(line, "warn %d %n", &whose, &start) == 1 && whose == task)
            slurm_error("vsysfs: warning: %s", line + start);
    }
    free(text);
    enter_working_folder_anew();
    return 0;
}

/* The holder must be gone before Slurm removes the step's cgroups, which is before slurm_spank_exit. */
int slurm_spank_task_exit(spank_t spank, int argc, char **argv) {
    if (holder < 0 || ++tasks_ended < tasks)
        return 0;
    open(holders_namespace, O_RDONLY | O_CLOEXEC); /* so that srun does not wait while its mounts are undone */
    if (!syscall(PIDFD_SEND_SIGNAL, holder, SIGKILL, NULL, 0))
        wait_for(holder, RESTART_SECONDS);
    return 0;
}
