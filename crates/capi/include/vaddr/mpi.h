// Groups that span the processes of an MPI job. This header holds all the code that calls MPI, so libvaddr links none.
#ifndef VADDR_MPI_H
#define VADDR_MPI_H

#include <mpi.h>
#include <stdlib.h>
#include <string.h>
#include <vaddr.h>

// The names that start with vaddr_mpi_ are this header's own.
typedef struct vaddr_mpi_link {
  // A duplicate, so that the caller's own messages stay apart. Its errors end the job.
  MPI_Comm communicator;
  // Room for one message to and from each process.
  MPI_Request *requests;
  int started;
} vaddr_mpi_link;

static inline int vaddr_mpi_send(void *context, uint32_t to, const void *bytes, uint64_t len_bytes) {
  vaddr_mpi_link *link = (vaddr_mpi_link *)context;
  return MPI_Isend(bytes, (int)len_bytes, MPI_BYTE, (int)to, 0, link->communicator, &link->requests[link->started++]);
}

static inline int vaddr_mpi_receive(void *context, uint32_t from, void *bytes, uint64_t len_bytes) {
  vaddr_mpi_link *link = (vaddr_mpi_link *)context;
  return MPI_Irecv(bytes, (int)len_bytes, MPI_BYTE, (int)from, 0, link->communicator, &link->requests[link->started++]);
}

static inline int vaddr_mpi_test(void *context, int *is_done) {
  vaddr_mpi_link *link = (vaddr_mpi_link *)context;
  int status = MPI_SUCCESS;
  *is_done = 1;
  while (status == MPI_SUCCESS && *is_done && link->started > 0) {
    status = MPI_Test(&link->requests[link->started - 1], is_done, MPI_STATUS_IGNORE);
    if (*is_done) link->started--;
  }
  return status;
}

// MPI completes the last messages by itself, and keeps the communicator until then.
static inline void vaddr_mpi_release(void *context) {
  vaddr_mpi_link *link = (vaddr_mpi_link *)context;
  while (link->started > 0) MPI_Request_free(&link->requests[--link->started]);
  MPI_Comm_free(&link->communicator);
  free(link->requests);
  free(link);
}

// MPI_Finalize first deletes the attributes of MPI_COMM_SELF, and so calls this while MPI still works.
static inline int vaddr_mpi_at_finalize(MPI_Comm self, int key, void *value, void *state) {
  (void)self, (void)key, (void)value, (void)state;
  vaddr_group_leave_all();
  return MPI_SUCCESS;
}

// Why no message can be sent on a communicator, or null.
static inline const char *vaddr_mpi_obstacle(MPI_Comm communicator) {
  int is_started, is_finalized, is_inter;
  MPI_Initialized(&is_started);
  MPI_Finalized(&is_finalized);
  if (!is_started) return "MPI has not been started; call MPI_Init_thread with MPI_THREAD_MULTIPLE";
  if (is_finalized) return "MPI has been finalized";
  if (communicator == MPI_COMM_NULL) return "the communicator is MPI_COMM_NULL";
  MPI_Comm_test_inter(communicator, &is_inter);
  return is_inter ? "a group cannot span an intercommunicator" : NULL;
}

static inline const char *vaddr_mpi_low_thread_level(void) {
  int level;
  MPI_Query_thread(&level);
  if (level == MPI_THREAD_SINGLE) return "a group needs MPI_THREAD_MULTIPLE, and MPI was started with MPI_THREAD_SINGLE";
  if (level == MPI_THREAD_FUNNELED) return "a group needs MPI_THREAD_MULTIPLE, and MPI was started with MPI_THREAD_FUNNELED";
  if (level == MPI_THREAD_SERIALIZED) return "a group needs MPI_THREAD_MULTIPLE, and MPI was started with MPI_THREAD_SERIALIZED";
  return NULL;
}

// As vaddr_group_create_with_transport, for all processes of the communicator. MPI must have been started by MPI_Init_thread with
// MPI_THREAD_MULTIPLE, since the streams' threads send the messages. A lower level is VADDR_ERROR_UNSUPPORTED.
//
// The group may be destroyed before or after MPI_Finalize, which waits for the group's queued collectives.
static inline int vaddr_group_create_mpi(uint32_t count, vaddr_stream *const *streams, MPI_Comm communicator, vaddr_group **out) {
  vaddr_transport transport;
  memset(&transport, 0, sizeof transport);
  transport.size = 1;
  transport.send = vaddr_mpi_send;
  transport.receive = vaddr_mpi_receive;
  transport.test = vaddr_mpi_test;
  transport.refusal = vaddr_mpi_obstacle(communicator);
  if (!transport.refusal) {
    int rank, size, key;
    vaddr_mpi_link *link = (vaddr_mpi_link *)calloc(1, sizeof *link);
    MPI_Comm_rank(communicator, &rank);
    MPI_Comm_size(communicator, &size);
    // Without these the others could not be told, and would wait for ever.
    if (link) link->requests = (MPI_Request *)calloc(2 * (size_t)size, sizeof(MPI_Request));
    if (!link || !link->requests || MPI_Comm_dup(communicator, &link->communicator) != MPI_SUCCESS) {
      MPI_Abort(communicator, 1);
      abort();
    }
    MPI_Comm_set_errhandler(link->communicator, MPI_ERRORS_ARE_FATAL);
    {
      static int is_hooked;
      if (!__atomic_exchange_n(&is_hooked, 1, __ATOMIC_RELAXED)) {
        MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, vaddr_mpi_at_finalize, &key, NULL);
        MPI_Comm_set_attr(MPI_COMM_SELF, key, NULL);
        MPI_Comm_free_keyval(&key);
      }
    }
    transport.context = link;
    transport.rank = (uint32_t)rank;
    transport.size = (uint32_t)size;
    transport.refusal = vaddr_mpi_low_thread_level();
    transport.release = vaddr_mpi_release;
  }
  return vaddr_group_create_with_transport(count, streams, &transport, out);
}

#endif
