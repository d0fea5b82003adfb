"""The kernel that crops, resizes, flips and normalises a batch of images of any sizes."""

import functools
import struct

from asyncloader._placement.cuda.kernels import NUMBER_FORMATS, Conversion

# One thread makes one pixel. The filters, their windows and the rounding between the two
# directions are Pillow's, always across first. Without antialiasing, the filters are OpenCV's.
_SOURCE = """
// The pixels that may be read, the bytes between two of them, and the part that is resized.
struct Axis { long long count, step; double start, length; };
struct Crop { long long row, start; Axis down, across; long long flip, cubic, antialias, planar; };

struct Filter {
    long long count;
    int first, stop;
    float offset, narrowing, a;
    bool cubic;

    __device__ Filter(const Crop& crop, const Axis& axis, unsigned at, unsigned size) {
        const double reduction = axis.length / size, centre = axis.start + (at + 0.5) * reduction;
        const double widening = crop.antialias && reduction > 1 ? reduction : 1;
        const double reach = widening * (crop.cubic ? 2 : 1);
        count = axis.count;
        first = (int)(centre - reach + 2.5) - 2;  // rounded down, also just below zero
        stop = (int)(centre + reach + 0.5);
        if (crop.antialias && first < 0) first = 0;
        if (crop.antialias && stop > count) stop = count;
        offset = first + 0.5 - centre;
        narrowing = 1 / widening;
        a = crop.antialias ? -0.5f : -0.75f;
        cubic = crop.cubic;
    }

    __device__ float weight(int tap) const {
        float x = (tap - first + offset) * narrowing;
        if (x < 0) x = -x;
        if (!cubic) return x < 1 ? 1 - x : 0;
        if (x < 1) return ((a + 2) * x - (a + 3)) * x * x + 1;
        return x < 2 ? (((x - 5) * x + 8) * x - 4) * a : 0;
    }

    __device__ long long pixel(int tap) const {
        return tap < 0 ? 0 : tap < count ? tap : count - 1;
    }
};

__device__ inline unsigned char to_level(float value) {
    return value <= 0 ? 0 : value >= 255 ? 255 : (unsigned char)(value + 0.5f);
}

extern "C" __global__ void convert(
    %(target)s* __restrict__ out, const unsigned char* __restrict__ in, const %(work)s* constants,
    unsigned long long count, unsigned long long inner, unsigned long long channels,
    const Crop* crops, unsigned long long images, unsigned long long height,
    unsigned long long width
) {
    const unsigned long long area = height * width;
    const unsigned long long stride = (unsigned long long)gridDim.x * blockDim.x;
    unsigned long long n = blockIdx.x * blockDim.x + threadIdx.x;
    for (; n < images * area; n += stride) {
        const Crop crop = crops[n / area];
        const unsigned place = n %% area, column = place %% (unsigned)width;
        const Filter down(crop, crop.down, place / (unsigned)width, height);
        const Filter across(crop, crop.across, crop.flip ? width - 1 - column : column, width);
        float sums[3] = {0, 0, 0}, total = 0;
        for (int v = down.first; v < down.stop; ++v) {
            const unsigned char* line = in + crop.start + down.pixel(v) * crop.down.step;
            float parts[3] = {0, 0, 0}, line_total = 0;
            for (int u = across.first; u < across.stop; ++u) {
                const unsigned char* rgb = line + across.pixel(u) * crop.across.step;
                const float weight = across.weight(u);
                for (int k = 0; k < 3; ++k) parts[k] += weight * rgb[k];
                line_total += weight;
            }
            const float weight = down.weight(v), share = 1 / line_total;
            for (int k = 0; k < 3; ++k)
                sums[k] += weight * (crop.antialias ? to_level(parts[k] * share) : parts[k]);
            total += weight;
        }
        for (int k = 0; k < 3; ++k) {
            const unsigned long long i =
                crop.row * 3 * area + (crop.planar ? k * area + place : 3ull * place + k);
            const unsigned char x = to_level(sums[k] / total);
            %(value)s
            out[i] = %(store)s;
        }
    }
}
"""
CROP = struct.Struct("=2q 2q2d 2q2d 4q")


@functools.lru_cache(64)
def code(conversion: Conversion) -> str:
    """The CUDA source. Each pixel is rounded to uint8, as on the CPU, and then converted."""
    return NUMBER_FORMATS + _SOURCE % conversion.parts()
