// Groups that span the processes of an MPI job, over <vaddr/mpi.h>, which describes them.
#pragma once

#include <vaddr/mpi.h>

#include <vaddr.hpp>

namespace vaddr {

inline group mpi_group(const std::vector<stream>& streams, MPI_Comm communicator) {
  return group(streams, [&](std::uint32_t count, vaddr_stream* const* handles, vaddr_group** out) {
    return vaddr_group_create_mpi(count, handles, communicator, out);
  });
}

}  // namespace vaddr
