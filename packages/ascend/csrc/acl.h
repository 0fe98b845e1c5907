// The few functions of CANN's runtime that the module calls, declared here so that the wheel builds
// where there is no CANN. The enums of <acl/acl_rt.h> are passed as their values.
#pragma once

#include <cstdint>

extern "C" {
int aclrtGetDevice(int32_t* device);
int aclrtGetDeviceInfo(uint32_t device, int attribute, int64_t* value);
int aclrtGetLastError(int level);
const char* aclGetRecentErrMsg();
}

namespace bitlathe::ascend {

constexpr int kAclThreadLevel = 0;        // ACL_RT_THREAD_LEVEL
constexpr int kAclVectorCoreCount = 201;  // ACL_DEV_ATTR_VECTOR_CORE_NUM

}  // namespace bitlathe::ascend
