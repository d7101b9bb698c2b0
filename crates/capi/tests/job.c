// Lowers a job on a dmabuf device, and reads its memory through the table.
#include <stddef.h>
#include <unistd.h>

#include "expect.h"

_Static_assert(sizeof(vaddr_profile) == 16 && offsetof(vaddr_job_range, access) == 16, "layouts never change");

int main(void) {
  vaddr_device *device;
  vaddr_stream *stream;
  vaddr_t scores, frame;
  int fd;
  OK(vaddr_device_open("dmabuf,source=memfd,profile=visconti,contiguous=off", &device));
  OK(vaddr_stream_create(device, &stream));
  OK(vaddr_malloc(device, 64, &scores));
  OK(vaddr_dmabuf_create(device, 4096, &fd));
  OK(vaddr_adopt_descriptor(device, fd, &frame));
  OK(close(fd));
  OK(vaddr_write(stream, frame + 0x100, "roi", 4));

  vaddr_job_range ranges[] = {
      {scores, 8, VADDR_ARG_READ}, {frame + 0x100, 4, VADDR_ARG_READ}, {scores + 8, 56, VADDR_ARG_WRITE}};
  const vaddr_profile dnn = {VADDR_PROFILE_VISCONTI_DNN, 0, 0}, one_buffer = {VADDR_PROFILE_CUSTOM, 1, 100},
                      unknown = {9, 0, 0};
  vaddr_job *job;
  vaddr_job_layout layout;
  vaddr_job_encoded encoded;
  OK(vaddr_job_create(stream, &dnn, 3, ranges, &job));
  OK(vaddr_job_describe(job, &layout) | vaddr_job_encode(job, &encoded));
  EXPECT(layout.table_count == 2 && layout.location_count == 3);
  EXPECT(layout.table[0].access == VADDR_ARG_READ_WRITE && layout.table[1].access == VADDR_ARG_READ);
  EXPECT(layout.locations[1].index == 1 && layout.locations[1].offset == 0x100);
  const uint32_t table[] = {layout.table[0].buffer, 0, 0, layout.table[1].buffer, 0, 1}, addresses[] = {0, 0x1001, 0x80};
  EXPECT(encoded.table_bytes == sizeof table && memcmp(encoded.table, table, sizeof table) == 0);
  EXPECT(encoded.address_count == 3 && memcmp(encoded.addresses, addresses, sizeof addresses) == 0);

  char text[4];
  fd = (int)layout.table[1].buffer;
  EXPECT(pread(fd, text, 4, 0x100) == 4 && strcmp(text, "roi") == 0);
  OK(vaddr_job_destroy(job));

  OK(vaddr_job_create(stream, NULL, 3, ranges, &job));
  REFUSED(vaddr_job_encode(job, &encoded), UNSUPPORTED, "Visconti");
  OK(vaddr_job_destroy(job) | vaddr_job_destroy(NULL));
  REFUSED(vaddr_job_create(stream, &one_buffer, 3, ranges, &job), TOO_LARGE, "at most 1");
  REFUSED(vaddr_job_create(stream, &unknown, 3, ranges, &job), INVALID_INPUT, "profile");
  REFUSED(vaddr_job_create(stream, NULL, 3, NULL, &job), INVALID_INPUT, "`ranges`");
  REFUSED(vaddr_job_create(NULL, NULL, 3, ranges, &job), INVALID_INPUT, "`stream`");
  REFUSED(vaddr_job_describe(NULL, &layout), INVALID_INPUT, "`job`");
  ranges[2].bytes++;
  REFUSED(vaddr_job_create(stream, &dnn, 3, ranges, &job), OUT_OF_BOUNDS, "range 2");
  ranges[0].access = 0;
  REFUSED(vaddr_job_create(stream, &dnn, 3, ranges, &job), INVALID_INPUT, "range 0");

  OK(vaddr_stream_destroy(stream) | vaddr_device_close(device));
  EXPECT(close(fd) == -1);
  REFUSED(vaddr_dmabuf_create(NULL, 1, &fd), INVALID_INPUT, "`device`");
  return 0;
}
