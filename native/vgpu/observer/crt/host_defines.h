// PyTorch's allocator header includes CUDA's, which include this file of the toolkit. The wheels
// lack it, and a host compiler needs only these few words from it.
#pragma once

#define CUDARTAPI
#define CUDARTAPI_CDECL
#define __align__(n) __attribute__((aligned(n)))
#define __builtin_align__(n) __align__(n)
#define __cudart_builtin__
#define __device__
#define __device_builtin__
#define __host__
