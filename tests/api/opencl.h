/* What the OpenCL tests share. */
#pragma once
#include "check.h"

#define CL_TARGET_OPENCL_VERSION 300
#include <CL/cl_ext.h>
#include <ferry.h>

#define CL(call) EXPECT_EQ(call, CL_SUCCESS)
enum { MOST_DEVICES = 16 };

/* Those of the first platform. */
static inline int list_devices(cl_device_id devices[MOST_DEVICES]) {
    cl_platform_id platform;
    cl_uint count;
    CL(clGetPlatformIDs(1, &platform, NULL));
    CL(clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, MOST_DEVICES, devices, &count));
    return count < MOST_DEVICES ? (int)count : MOST_DEVICES;
}
