// Which kernels this processor can run.
#pragma once

#include <vector>

#include "kernels.h"

namespace reprise {

struct InstructionSet {
  const char* name;
  const Kernels& (*kernels)();
};

// The best comes first.
std::vector<InstructionSet> supported_instruction_sets();

}  // namespace reprise
