#include "waking.h"

#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <csignal>

namespace gpupath::share::waking {
namespace {

using Handler = void (*)(int, siginfo_t*, void*);

constinit std::atomic<bool> is_by_daemon = false;
constinit std::atomic<Handler> programs_handler = nullptr;

void on_continue(int number, siginfo_t* info, void* context) {
  // The program's handler may pass the signal on to the one before it, which is this.
  static constinit std::atomic<bool> is_passing_on = false;
  if (is_passing_on.exchange(true)) return;
  is_by_daemon = info->si_code == SI_QUEUE;
  const Handler next = programs_handler;
  if (!is_by_daemon && next != nullptr) next(number, info, context);
  is_passing_on = false;
}

}  // namespace

void listen() {
  struct sigaction action{};
  sigaction(SIGCONT, nullptr, &action);
  if (action.sa_sigaction == on_continue) return;
  const bool has_handler = action.sa_handler != SIG_DFL && action.sa_handler != SIG_IGN;
  programs_handler = has_handler ? action.sa_sigaction : nullptr;
  action.sa_sigaction = on_continue;
  action.sa_flags |= SA_SIGINFO | SA_ONSTACK | (has_handler ? 0 : SA_RESTART);
  sigaction(SIGCONT, &action, nullptr);
  sigset_t only;
  sigemptyset(&only);
  sigaddset(&only, SIGCONT);
  pthread_sigmask(SIG_UNBLOCK, &only, nullptr);
}

bool is_woken() { return is_by_daemon; }

void stop_again() {
  if (is_by_daemon) kill(getpid(), SIGSTOP);
}

}  // namespace gpupath::share::waking
