/* This file pauses the process's other threads in a signal handler, as a garbage collector does.
 *
 * A thread takes a signal only outside the kernel, so none is halfway through a read() either. The
 * signal is the one by which glibc brings setuid() to every thread. A program can neither block nor
 * handle it, and glibc's handler still gets the deliveries that are not ours.
 */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/futex.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "backend.h"

#define SIGSETXID 33
#define TIMEOUT_NS 2000000000u

typedef void handler_t(int, siginfo_t *, void *);

/* This is the kernel's structure on x86-64 and aarch64. glibc's sigaction() refuses our signal. */
struct kernel_action {
    handler_t *handler;
    unsigned long flags;
    void (*restorer)(void);
    uint64_t mask;
};

static pthread_mutex_t pause_lock = PTHREAD_MUTEX_INITIALIZER;
static handler_t *glibc_handler;
static atomic_int is_paused, waiting;

static void forget_waiting(void) { waiting = 0; }

__attribute__((constructor)) static void register_fork_handlers(void) {
    pthread_atfork(NULL, NULL, forget_waiting);
}

static void wait_in_handler(int number, siginfo_t *info, void *context) {
    if (info->si_code != SI_QUEUE || info->si_value.sival_ptr != &is_paused) {
        glibc_handler(number, info, context);
        return;
    }
    int saved = errno;
    do { /* The next pause may have counted this thread before it could leave. */
        waiting++;
        while (is_paused) syscall(SYS_futex, &is_paused, FUTEX_WAIT_PRIVATE, 1, NULL);
        waiting--;
    } while (is_paused);
    errno = saved;
}

static bool install_handler(void) {
    struct kernel_action action;
    if (syscall(SYS_rt_sigaction, SIGSETXID, NULL, &action, sizeof action.mask)) return false;
    if (action.handler == wait_in_handler) return true;
    if (!(action.flags & SA_SIGINFO)) return false; /* The C library is not glibc. */
    glibc_handler = action.handler;
    action.handler = wait_in_handler;
    action.mask = UINT64_MAX;
    return !syscall(SYS_rt_sigaction, SIGSETXID, &action, NULL, sizeof action.mask);
}

/* Return a number from a thread's status file, or 0. */
static uint64_t field_of(const char *status, const char *name, int base) {
    const char *line = strstr(status, name);
    return line ? strtoull(line + strlen(name), NULL, base) : 0;
}

static const char *status_of(int tasks, const char *thread) {
    static char text[1 << 16];
    strcpy(stpcpy(text, thread), "/status");
    int fd = openat(tasks, text, O_RDONLY | O_CLOEXEC);
    ssize_t length = fd < 0 ? 0 : read(fd, text, sizeof text - 1);
    if (fd >= 0) close(fd);
    text[length > 0 ? length : 0] = '\0';
    return text;
}

/* Signal each thread that is neither in the handler nor on its way there. */
static void signal_others(int tasks) {
    _Alignas(struct dirent64) char entries[4096];
    siginfo_t info = {.si_signo = SIGSETXID, .si_code = SI_QUEUE};
    info.si_value.sival_ptr = &is_paused;
    lseek(tasks, 0, SEEK_SET);
    for (long size; (size = syscall(SYS_getdents64, tasks, entries, sizeof entries)) > 0;) {
        for (long at = 0; at < size; at += ((struct dirent64 *)(entries + at))->d_reclen) {
            const char *name = ((struct dirent64 *)(entries + at))->d_name;
            long thread = (long)strtoull(name, NULL, 10);
            if (!thread || thread == syscall(SYS_gettid)) continue;
            const char *status = status_of(tasks, name);
            uint64_t busy = field_of(status, "\nSigPnd:", 16) | field_of(status, "\nSigBlk:", 16);
            if (!(busy >> (SIGSETXID - 1) & 1))
                syscall(SYS_rt_tgsigqueueinfo, getpid(), thread, SIGSETXID, &info);
        }
    }
}

/* A waiting thread can neither end nor start another, so the two counts may be read in turn. */
static bool all_are_waiting(int tasks) {
    uint64_t others = (uint64_t)waiting;
    return others + 1 == field_of(status_of(tasks, ".."), "\nThreads:", 10);
}

bool cpu_pause_threads(void) {
    pthread_mutex_lock(&pause_lock);
    int tasks = install_handler() ? open("/proc/self/task", O_RDONLY | O_CLOEXEC) : -1;
    bool all_wait = false;
    is_paused = true;
    for (uint64_t start = now_ns(); tasks >= 0 && !all_wait && now_ns() - start < TIMEOUT_NS;) {
        signal_others(tasks);
        usleep((useconds_t)((now_ns() - start) / 4000));
        all_wait = all_are_waiting(tasks);
    }
    if (tasks >= 0) close(tasks);
    if (!all_wait) cpu_resume_threads();
    return all_wait;
}

void cpu_resume_threads(void) {
    is_paused = false;
    syscall(SYS_futex, &is_paused, FUTEX_WAKE_PRIVATE, INT_MAX);
    pthread_mutex_unlock(&pause_lock);
}
