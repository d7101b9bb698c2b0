// Checks for the C and C++ tests. Each ends the process at its first failure.
#pragma once

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <vaddr.h>

static inline void expect_at(int holds, const char *claim, int line) {
  if (holds) return;
  fprintf(stderr, "line %d: %s\nlast error: %s\n", line, claim, vaddr_last_error());
  _Exit(1);
}

#define EXPECT(claim) expect_at((claim) ? 1 : 0, #claim, __LINE__)
#define OK(call) EXPECT((call) == VADDR_OK)
#define REFUSED(call, status, naming) EXPECT((call) == VADDR_ERROR_##status && strstr(vaddr_last_error(), naming))
