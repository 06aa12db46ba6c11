// A stopped program cannot give up its memory. So the daemon continues it, with a SIGCONT that it
// sends by sigqueue, and the program stops itself again once it has moved out. A SIGCONT of any
// other kind is the user's, and lasts.
#pragma once

namespace gpupath::share::waking {

// Puts our handler in front of the program's. Call it now and then, from one thread.
void listen();
// Whether the last SIGCONT was the daemon's.
bool is_woken();
void stop_again();

}  // namespace gpupath::share::waking
