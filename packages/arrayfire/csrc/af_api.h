// The part of ArrayFire's C interface that we call, so that building needs no ArrayFire.
// Its enums are passed as ints.
#pragma once

#include <cstddef>

#include "cl_api.h"

extern "C" {

using af_array = void*;
using af_err = int;
using dim_t = long long;

struct af_seq {
  double begin, end, step;  // The end is included.
};

af_err af_get_version(int* major, int* minor, int* patch);
void af_get_last_error(char** message, dim_t* length);
const char* af_err_to_string(af_err code);
af_err af_free_host(void* memory);

af_err af_set_backend(int backend);
af_err af_get_active_backend(int* backend);
af_err af_get_available_backends(int* mask);
af_err af_get_backend_count(unsigned* count);
af_err af_get_backend_id(int* backend, af_array array);
af_err af_get_device_id(int* device, af_array array);

af_err af_get_device_count(int* count);
af_err af_get_device(int* device);
af_err af_set_device(int device);
af_err af_device_info(char* name, char* platform, char* toolkit, char* compute);
af_err af_get_dbl_support(bool* available, int device);
af_err af_device_mem_info(size_t* held_bytes, size_t* held_buffers, size_t* used_bytes,
                          size_t* used_buffers);
af_err af_device_gc();

af_err af_create_array(af_array* out, const void* data, unsigned ndims, const dim_t* dims,
                       int type);
af_err af_create_handle(af_array* out, unsigned ndims, const dim_t* dims, int type);
af_err af_release_array(af_array array);
af_err af_get_elements(dim_t* elements, af_array array);
af_err af_get_type(int* type, af_array array);
af_err af_get_data_ptr(void* data, af_array array);
af_err af_get_device_ptr(void** memory, af_array array);
af_err af_unlock_array(af_array array);
af_err af_eval(af_array array);

af_err af_index(af_array* out, af_array in, unsigned ndims, const af_seq* ranges);
af_err af_lookup(af_array* out, af_array in, af_array indices, unsigned dim);
af_err af_moddims(af_array* out, af_array in, unsigned ndims, const dim_t* dims);
af_err af_cast(af_array* out, af_array in, int type);
af_err af_add(af_array* out, af_array a, af_array b, bool broadcast);
af_err af_mul(af_array* out, af_array a, af_array b, bool broadcast);
af_err af_bitand(af_array* out, af_array a, af_array b, bool broadcast);
af_err af_bitshiftl(af_array* out, af_array a, af_array b, bool broadcast);
af_err af_bitshiftr(af_array* out, af_array a, af_array b, bool broadcast);
af_err af_matmul(af_array* out, af_array a, af_array b, int transpose_a, int transpose_b);

af_err afcl_get_context(_cl_context** context, bool retain);
af_err afcl_get_queue(_cl_command_queue** queue, bool retain);
af_err afcl_get_device_id(_cl_device_id** device);
af_err afcl_get_device_type(int* type);
}
