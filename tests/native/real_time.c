// real_time POLICY CALLS manual|worker|control: counts what the control loop's functions do.
// It prints the allocations and locks of all threads, and the system calls of the acting one.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fastdt.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

static _Atomic long n_allocations, n_locks, n_system_calls;

// The dynamic linker prefers these definitions to libc's, in libfastdt and within libc.
// dlsym() allocates nothing when it succeeds.
#define COUNT(counter, Result, name, parameters, arguments) \
  Result name parameters {                                  \
    static Result(*_Atomic next) parameters;                \
    if (!next) next = dlsym(RTLD_NEXT, #name);              \
    ++counter;                                              \
    return next arguments;                                  \
  }

COUNT(n_allocations, void*, malloc, (size_t size), (size))
COUNT(n_allocations, void*, calloc, (size_t n, size_t size), (n, size))
COUNT(n_allocations, void*, realloc, (void* block, size_t size), (block, size))
COUNT(n_allocations, void*, memalign, (size_t unit, size_t size), (unit, size))
COUNT(n_allocations, void*, aligned_alloc, (size_t unit, size_t size), (unit, size))
COUNT(n_allocations, int, posix_memalign, (void** block, size_t unit, size_t size),
      (block, unit, size))
COUNT(n_allocations, void*, mmap,
      (void* at, size_t size, int access, int flags, int file, off_t from),
      (at, size, access, flags, file, from))
COUNT(n_locks, int, pthread_mutex_lock, (void* lock), (lock))
COUNT(n_locks, int, pthread_mutex_trylock, (void* lock), (lock))
COUNT(n_locks, int, pthread_rwlock_rdlock, (void* lock), (lock))
COUNT(n_locks, int, pthread_rwlock_wrlock, (void* lock), (lock))
COUNT(n_locks, int, pthread_spin_lock, (void* lock), (lock))

static void check(int status) {
  if (status == 0) return;
  fprintf(stderr, "status %d: %s\n", status, fastdt_last_error());
  _exit(1);
}

static void count_system_call(int signal) { ++n_system_calls; }

// From now on this thread's system calls raise a signal, but for those that report and exit.
static void trap_system_calls(void) {
  struct sock_filter filter[] = {
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_rt_sigreturn, 5, 0),
      BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_exit_group, 4, 0),
      BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_write, 0, 2),
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args[0])),
      BPF_JUMP(BPF_JMP | BPF_JGT, STDERR_FILENO, 0, 1),
      BPF_STMT(BPF_RET, SECCOMP_RET_TRAP),
      BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW)};
  const struct sock_fprog program = {sizeof filter / sizeof *filter, filter};
  signal(SIGSYS, count_system_call);
  check(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
  check(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program));
}

int main(int argc, char** argv) {
  const long n_calls = atol(argv[2]);
  const bool manual = strcmp(argv[3], "worker") != 0, control = strcmp(argv[3], "control") == 0;
  const fastdt_options options = {.manual_prefill = manual, .deadline = 1e-6};
  fastdt_policy* policy;
  check(fastdt_load(argv[1], &options, &policy));
  check(fastdt_swap(policy, argv[1]));  // so the first call also takes a new model over
  const size_t n_obs = fastdt_get_info(policy)->n_obs, n_action = fastdt_get_info(policy)->n_action;
  float *obs = calloc(n_obs, sizeof(float)), *action = calloc(n_action, sizeof(float));
  setvbuf(stdout, NULL, _IONBF, 0);

  if (manual) trap_system_calls();
  n_allocations = n_locks = 0;
  for (long call = 1; call <= n_calls; ++call) {
    obs[call % n_obs] = call % 97 ? call % 7 * 0.1f : 1e4f;  // at times far out of range
    check(fastdt_act(policy, obs, n_obs, call % 2 ? 0.01 : FASTDT_NO_REWARD, action, n_action));
    if (call % 50 == 0) check(fastdt_act_without_obs(policy, 0, action, n_action));
    if (call % 150 == 0) check(fastdt_reset(policy, 10));
    if (call % 10 != 0 && manual) check(fastdt_prefill(policy));
    if (call % (n_calls / 50) == 0 && !manual) usleep(2000);  // so that the worker gets a turn
  }
  if (control) {
    fastdt_obs_name(policy, 0);  // the library keeps the name, under a lock
    getppid();
  }
  const long counts[] = {n_allocations, n_locks, n_system_calls};
  printf("%ld %ld %ld\n", counts[0], counts[1], counts[2]);
  _exit(0);
}
