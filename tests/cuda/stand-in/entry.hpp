// The interface between the stand-in driver and a kernel that was compiled for the host.
#pragma once

struct Dim3 {
  unsigned x, y, z;
};

constexpr unsigned long kMaxSharedBytes = 96 << 10;

struct Machine {
  Dim3 thread, block, threads, blocks;
  void (*barrier)();
  bool trapped;
};

struct Entry {
  void (*call)(void** values);
  unsigned params;
  const unsigned long* sizes;
  Machine* machine;
  char* dynamic_shared;
};
