//! HIP's functions as the linker resolved them, for the `link-hip` feature.
//!
//! hip-sys was generated from ROCm 5.4, so only addresses are taken from it. Values still follow the version that the
//! runtime reports.

use super::{driver, hip};
use hip_sys::hiprt::{self, hipDeviceAttribute_t as Attribute};
use std::ffi::{c_int, c_void};

pub fn lookup(name: &str) -> Option<*mut c_void> {
    macro_rules! among {
        ($($function:ident)*) => {
            match name {
                $(stringify!($function) => Some(hiprt::$function as *mut c_void),)*
                _ => None,
            }
        };
    }
    among! {
        hipDeviceCanAccessPeer hipDeviceEnablePeerAccess hipExtStreamCreateWithCUMask
        hipDeviceGetAttribute hipDeviceGetName hipDeviceGetPCIBusId
        hipDeviceGetStreamPriorityRange hipDeviceGetUuid hipDeviceSynchronize hipEventCreateWithFlags hipEventDestroy
        hipEventQuery hipEventRecord hipFree hipGetDevice hipGetDeviceCount hipGetErrorString hipGetLastError
        hipHostGetDevicePointer hipHostRegister hipHostUnregister hipInit hipIpcCloseMemHandle hipIpcGetMemHandle
        hipIpcOpenMemHandle hipMalloc hipMemGetAddressRange hipMemcpy hipMemcpyAsync
        hipModuleGetFunction hipModuleLaunchKernel hipModuleLoadData hipPeekAtLastError hipPointerGetAttribute
        hipPointerGetAttributes hipRuntimeGetVersion hipSetDevice hipStreamCreateWithPriority hipStreamDestroy
        hipStreamQuery hipStreamSynchronize hipStreamWriteValue64
        hipFreeAsync hipIpcGetEventHandle hipIpcOpenEventHandle hipMallocAsync hipStreamWaitEvent
        hipGetDeviceProperties hipMemRangeGetAttribute hipMemGetAccess hipMemcpy2DAsync hipStreamIsCapturing hipStreamWaitValue64
        hipThreadExchangeStreamCaptureMode hipExtGetLinkTypeAndHopCount
        hipMemAddressFree hipMemAddressReserve hipMemExportToShareableHandle hipMemImportFromShareableHandle hipMemMap
        hipMemRelease hipMemRetainAllocationHandle hipMemSetAccess hipMemUnmap
    }
}

const _: () = {
    assert!(hip::ROCM_5.memory_device == hiprt::hipMemoryType::hipMemoryTypeDevice as c_int);
    assert!(hip::ROCM_5.ipc_lazy_peer_access == hiprt::hipIpcMemLazyEnablePeerAccess);
    assert!(hip::POINTER_BUFFER_ID == hiprt::hipPointer_attribute::HIP_POINTER_ATTRIBUTE_BUFFER_ID as c_int);
    assert!(hip::DEVICE_MULTIPROCESSORS == Attribute::hipDeviceAttributeMultiprocessorCount as c_int);
    assert!(hip::DEVICE_MEMORY_BUS_BITS == Attribute::hipDeviceAttributeMemoryBusWidth as c_int);
    assert!(hip::DEVICE_MEMORY_KILOHERTZ == Attribute::hipDeviceAttributeMemoryClockRate as c_int);
    assert!(hip::DEVICE_HDP_FLUSH_REGISTER == Attribute::hipDeviceAttributeHdpMemFlushCntl as c_int);
    assert!(hip::DEVICE_IS_LARGE_BAR == Attribute::hipDeviceAttributeIsLargeBar as c_int);
    assert!(hip::COPY_ANY_DIRECTION == hiprt::hipMemcpyKind::hipMemcpyDefault as c_int);
    assert!(driver::NOT_READY == hiprt::hipError_t::hipErrorNotReady as c_int);
    assert!(driver::PIN_PORTABLE_AND_MAPPED == hiprt::hipHostRegisterPortable | hiprt::hipHostRegisterMapped);
    assert!(driver::STREAM_NON_BLOCKING == hiprt::hipStreamNonBlocking);
    assert!(driver::EVENT_WITHOUT_TIMING == hiprt::hipEventDisableTiming);
    assert!(size_of::<hip::PointerAttributes>() == size_of::<hiprt::hipPointerAttribute_t>());
    assert!(hip::OLD_PROPERTIES.bytes == size_of::<hiprt::hipDeviceProp_t>());
    assert!(hip::OLD_PROPERTIES.architecture == std::mem::offset_of!(hiprt::hipDeviceProp_t, gcnArchName));
    assert!(size_of::<super::IpcHandle>() == size_of::<hiprt::hipIpcMemHandle_t>());
};

#[cfg(test)]
mod tests {
    use crate::device::{self, Backend};

    #[test]
    fn every_function_of_the_back_end_is_linked() {
        let runtime = device::load(Backend::Hip).unwrap();
        assert!(runtime.version() >= (5, 7));
        assert!(runtime.locate(&raw const runtime as usize).is_none());
    }
}
