// The processes of a run: this one alone, or all that an MPI launcher has started.
#pragma once

#include <cstdlib>
#include <vaddr.hpp>
#ifdef WITH_MPI
#include <vaddr/mpi.hpp>
#endif

namespace job {

// Open MPI's launcher, MPICH's, or Slurm with either.
inline bool is_launched() { return std::getenv("PMIX_RANK") || std::getenv("PMI_RANK"); }

// Returns whether this is the first process, which alone prints and saves.
inline bool start() {
  if (!is_launched()) return true;
#ifdef WITH_MPI
  int level, rank;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &level);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  return rank == 0;
#else
  throw std::runtime_error("this build cannot join an MPI job; install MPI's headers, and build it again");
#endif
}

inline vaddr::group group_of(const std::vector<vaddr::stream>& streams) {
#ifdef WITH_MPI
  if (is_launched()) return vaddr::mpi_group(streams, MPI_COMM_WORLD);
#endif
  return vaddr::group(streams);
}

// A failure ends every process.
inline int end(int status) {
#ifdef WITH_MPI
  if (is_launched()) status ? MPI_Abort(MPI_COMM_WORLD, status) : MPI_Finalize();
#endif
  return status;
}

}  // namespace job
