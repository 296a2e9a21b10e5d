#ifndef NANHOUND_TOOLS_CLI_PROCESS_SIGNAL_WITNESS_H_
#define NANHOUND_TOOLS_CLI_PROCESS_SIGNAL_WITNESS_H_

#include <sys/types.h>

namespace nanhound {

// Tells a signal sent to this process alone from one sent to its whole process
// group or job, which the traced program has received by itself.
//
// siginfo cannot: `kill PID` and `kill -- -PGID` look the same in it. Giving
// the program a group of its own would take the terminal from the rest of a
// pipeline. So an idle child stays in the group and says what reached it too.
class SignalWitness {
 public:
  // The signals to ask about must be blocked already.
  SignalWitness();
  SignalWitness(const SignalWitness&) = delete;
  SignalWitness& operator=(const SignalWitness&) = delete;
  ~SignalWitness();

  // Whether the witness received `signal` since it was last asked. False if
  // the witness could not start or has died.
  bool AlsoReceived(int signal) const;

 private:
  pid_t pid_ = -1;
  int socket_ = -1;
};

}  // namespace nanhound

#endif  // NANHOUND_TOOLS_CLI_PROCESS_SIGNAL_WITNESS_H_
