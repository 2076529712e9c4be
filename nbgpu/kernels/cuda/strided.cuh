// Walks an array of shape (n0, n1, n2, n3) and of any strides, in bytes. Its rows are cut into
// segments of at most SEGMENT elements, one for each line of ROW_THREADS threads in a block.
// Calls visit(element, index), where the index is the element's in a contiguous copy.
template <class T, class Visit>
__device__ __forceinline__ void walk(
    const void* array, long long n0, long long n1, long long n2, long long n3,
    long long s0, long long s1, long long s2, long long s3, Visit visit) {
  const long long segment = (long long)blockIdx.x * blockDim.y + threadIdx.y;
  const long long segments_in_a_row = (n3 - 1) / SEGMENT + 1;
  const long long row = segment / segments_in_a_row, start = segment % segments_in_a_row * SEGMENT;
  if (row >= n0 * n1 * n2) return;
  const char* first =
      (const char*)array + row / n2 / n1 * s0 + row / n2 % n1 * s1 + row % n2 * s2 + start * s3;
  const long long index = row * n3 + start, step = s3 / (long long)sizeof(T);
  const int count = min(n3 - start, (long long)SEGMENT);
  for (int i = threadIdx.x; i < count; i += ROW_THREADS) {
    visit(((const T*)first)[i * step], index + i);
  }
}
