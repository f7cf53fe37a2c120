#include "stream/row_file.h"

namespace advisory_ingest {

void RowFile::write(void *data, uint32 size) {
    if (file_ == 0)
        file_ = OpenTemporaryFile(true);
    if (std::cmp_not_equal(
            FileWrite(file_, static_cast<char *>(data), size, written_, WAIT_EVENT_BUFFILE_WRITE),
            size))
        ereport(ERROR, errcode_for_file_access(),
                errmsg("could not write to file \"%s\": %m", FilePathName(file_)));
    written_ += size;
}

void RowFile::read(void *data, uint32 size) {
    if (std::cmp_not_equal(
            FileRead(file_, static_cast<char *>(data), size, read_, WAIT_EVENT_BUFFILE_READ), size))
        ereport(ERROR, errcode(ERRCODE_IO_ERROR),
                errmsg("could not read from file \"%s\"", FilePathName(file_)));
    read_ += size;
}

void RowFile::write(const HeapTupleData &row) {
    uint32 size = row.t_len;
    write(&size, sizeof size);
    write(row.t_data, size);
}

HeapTuple RowFile::read() {
    uint32 size = 0;
    read(&size, sizeof size);
    char *memory = allocate<char>(HEAPTUPLESIZE + size).data();
    auto *row = new (memory) HeapTupleData{};
    row->t_len = size;
    row->t_data = reinterpret_cast<HeapTupleHeader>(memory + HEAPTUPLESIZE);
    read(row->t_data, size);
    return row;
}

void RowFile::close() const {
    if (file_ != 0)
        FileClose(file_);
}

} // namespace advisory_ingest
