#include "successes.cuh"

// Successes in n trials, as a COUNT. Element i has the chance p[i % p_size], or `only_p` if p is
// empty.
extern "C" __global__ void binomial(
    unsigned* state, int substreams, long long size, COUNT* __restrict__ out, int n,
    const CHANCE* __restrict__ p, long long p_size, double only_p) {
  if (n == 1 && p_size == 0) {  // the commonest cases, which a CPU can do in vectors
    draw_each(state, substreams, size, [=](Substream& substream, long long i) {
      out[i] = substream.uniform<double>() < only_p;
    });
  } else if (n == 1 && p_size == size) {
    draw_each(state, substreams, size, [=](Substream& substream, long long i) {
      out[i] = substream.uniform<double>() < p[i];
    });
  } else {
    draw_each(state, substreams, size, [=](Substream& substream, long long i) {
      const double chance = p_size ? p[i % p_size] : only_p;
      out[i] = n == 1 ? substream.uniform<double>() < chance : successes(substream, n, chance);
    });
  }
}
