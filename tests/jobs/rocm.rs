//! The HIP back end against the real ROCm: its library, compiler, headers and bindings. None of this needs a GPU.

use std::cell::RefCell;
use std::ffi::{CString, c_void};
use std::fs;
use std::mem::{ManuallyDrop, offset_of};
use std::path::Path;
use std::process::Command;

use ferry::device::driver::{self, Driver};
use ferry::device::hip::{self, Conventions, Hip, PointerAttributes};
use ferry::device::hiprtc::Compiler;
use ferry::device::{IpcHandle, Runtime, hsa, kernels, vmm};
use libloading::Library;

use crate::harness::Job;
use crate::harness::build::{assert_in_c, compile_and_run, ferry, repository, run_tool, scratch};

const LIBRARY: &str = "rocm/lib/libamdhip64.so";

/// The names that the back end looks up, every one of which the real library must have.
fn functions(path: &Path) -> Vec<String> {
    // SAFETY: the runtime's initialisers have no preconditions, and it is never unloaded.
    let library = ManuallyDrop::new(unsafe { Library::new(path) }.unwrap());
    let names = RefCell::new(Vec::new());
    let lookup = |name: &str| {
        names.borrow_mut().push(name.to_owned());
        // SAFETY: only the address is taken.
        Some(*unsafe { library.get::<*mut c_void>(name.as_bytes()) }.expect(name))
    };
    assert_eq!(Driver::<Hip>::load(&lookup, path.into()).unwrap().version(), (6, 3));
    names.into_inner()
}

/// Each as a C expression, the prefix that bindgen gives it, and ferry's value.
fn constants(conventions: Conventions) -> Vec<(&'static str, &'static str, i64)> {
    vec![
        ("hipMemoryTypeDevice", "hipMemoryType_", conventions.memory_device.into()),
        ("hipIpcMemLazyEnablePeerAccess", "", conventions.ipc_lazy_peer_access.into()),
        ("HIP_POINTER_ATTRIBUTE_BUFFER_ID", "hipPointer_attribute_", hip::POINTER_BUFFER_ID.into()),
        ("hipDeviceAttributeMultiprocessorCount", "hipDeviceAttribute_t_", hip::DEVICE_MULTIPROCESSORS.into()),
        ("hipDeviceAttributeMemoryBusWidth", "hipDeviceAttribute_t_", hip::DEVICE_MEMORY_BUS_BITS.into()),
        ("hipDeviceAttributeMemoryClockRate", "hipDeviceAttribute_t_", hip::DEVICE_MEMORY_KILOHERTZ.into()),
        ("hipDeviceAttributeHdpMemFlushCntl", "hipDeviceAttribute_t_", hip::DEVICE_HDP_FLUSH_REGISTER.into()),
        ("hipDeviceAttributeIsLargeBar", "hipDeviceAttribute_t_", hip::DEVICE_IS_LARGE_BAR.into()),
        ("hipMemcpyDefault", "hipMemcpyKind_", hip::COPY_ANY_DIRECTION.into()),
        ("hipErrorAlreadyMapped", "hipError_t_", driver::ALREADY_MAPPED.into()),
        ("hipErrorNotReady", "hipError_t_", driver::NOT_READY.into()),
        ("hipErrorStreamCaptureUnsupported", "hipError_t_", driver::CAPTURE_UNSUPPORTED.into()),
        ("hipErrorStreamCaptureImplicit", "hipError_t_", driver::CAPTURE_IMPLICIT.into()),
        ("hipStreamWaitValueGte", "", driver::WAIT_AT_LEAST.into()),
        ("hipMemLocationTypeDevice", "hipMemLocationType_", vmm::LOCATION_IS_DEVICE.into()),
        ("hipMemHandleTypePosixFileDescriptor", "hipMemAllocationHandleType_", vmm::HANDLE_IS_FILE.into()),
        ("hipMemAccessFlagsProtReadWrite", "hipMemAccessFlags_", vmm::READ_AND_WRITE.into()),
        ("hipHostRegisterPortable | hipHostRegisterMapped", "", driver::PIN_PORTABLE_AND_MAPPED.into()),
        ("hipStreamNonBlocking", "", driver::STREAM_NON_BLOCKING.into()),
        ("hipEventInterprocess", "", driver::EVENT_BETWEEN_PROCESSES.into()),
        ("hipEventDisableTiming", "", driver::EVENT_WITHOUT_TIMING.into()),
    ]
}

const SIZES: [(&str, usize); 3] = [
    ("hipPointerAttribute_t", size_of::<PointerAttributes>()),
    ("hipIpcMemHandle_t", size_of::<IpcHandle>()),
    ("hipUUID", 16),
];

const POINTER_FIELDS: [(&str, usize); 6] = [
    ("type", offset_of!(PointerAttributes, memory_type)),
    ("device", offset_of!(PointerAttributes, ordinal)),
    ("devicePointer", offset_of!(PointerAttributes, device_pointer)),
    ("hostPointer", offset_of!(PointerAttributes, host_pointer)),
    ("isManaged", offset_of!(PointerAttributes, is_managed)),
    ("allocationFlags", offset_of!(PointerAttributes, allocation_flags)),
];

#[test]
fn the_headers_of_rocm_5_agree() {
    let (headers, library) = (reference!("debian/usr/include"), reference!(LIBRARY));
    let mut facts = vec!["HIP_VERSION_MAJOR == 5".to_owned()];
    let as_in_rocm_5 = |name: &String| name.replace(hip::NEW_PROPERTIES.function, hip::OLD_PROPERTIES.function);
    facts.extend(functions(&library).iter().map(|name| format!("sizeof &{}", as_in_rocm_5(name))));
    facts.push(format!("sizeof(hipDeviceProp_t) == {}", hip::OLD_PROPERTIES.bytes));
    facts.push(format!("offsetof(hipDeviceProp_t, gcnArchName) == {}", hip::OLD_PROPERTIES.architecture));
    facts.extend(constants(hip::ROCM_5).iter().map(|(name, _, value)| format!("({name}) == {value}")));
    facts.extend(SIZES.map(|(name, size)| format!("sizeof({name}) == {size}")));
    facts.extend(POINTER_FIELDS.map(|(name, at)| format!("offsetof(hipPointerAttribute_t, {name}) == {at}")));
    let flags = vec!["-D__HIP_PLATFORM_AMD__".into(), format!("-isystem{}", headers.display())];
    assert_in_c("rocm_5", &["hip/hip_runtime_api.h"], flags, &facts);
}

#[test]
fn the_bindings_of_rocm_6_and_7_agree() {
    let (bindings, library) = (reference!("rocm-bindings"), reference!(LIBRARY));
    let mut facts: Vec<_> = functions(&library).iter().map(|name| format!("size_of_val(&{name}) == 0")).collect();
    facts.extend(constants(hip::ROCM_6_AND_LATER).iter().map(|(name, of, value)| format!("({of}{name}) == {value}")));
    facts.extend(SIZES.map(|(name, size)| format!("size_of::<{name}>() == {size}")));
    facts.push(format!("size_of::<hipDeviceProp_tR0600>() == {}", hip::NEW_PROPERTIES.bytes));
    let architecture = hip::NEW_PROPERTIES.architecture;
    facts.push(format!("std::mem::offset_of!(hipDeviceProp_tR0600, gcnArchName) == {architecture}"));
    for (name, at) in POINTER_FIELDS {
        facts.push(format!("std::mem::offset_of!(hipPointerAttribute_t, {}) == {at}", name.replace("type", "type_")));
    }
    let asserts: String = facts.iter().map(|fact| format!("const _: () = assert!({fact});\n")).collect();
    // HIP's patch numbers in ROCm 6.2, 6.4, 7.0 and 7.14.
    for patch in [41134, 43484, 51831, 60850] {
        let (file, source) = (bindings.join(format!("bindings_{patch}.rs")), scratch(&format!("rocm_{patch}.rs")));
        fs::write(&source, format!("include!({file:?});\n{asserts}")).unwrap();
        let flags = ["--edition=2021", "--crate-type=lib", "--emit=metadata", "-Awarnings", "-o"];
        run_tool(Command::new("rustc").args(flags).arg(source.with_extension("rmeta")).arg(source));
    }
}

#[test]
fn the_headers_of_hsa_agree() {
    let values = [
        ("HSA_STATUS_ERROR_NOT_INITIALIZED", hsa::NOT_INITIALIZED as usize),
        ("HSA_EXT_POINTER_TYPE_UNKNOWN", hsa::POINTER_IS_UNKNOWN as usize),
        ("HSA_AGENT_INFO_DEVICE", hsa::AGENT_DEVICE_TYPE as usize),
        ("HSA_DEVICE_TYPE_GPU", hsa::DEVICE_IS_GPU as usize),
        ("offsetof(hsa_amd_pointer_info_t, type)", offset_of!(hsa::PointerInfo, kind)),
        ("offsetof(hsa_amd_pointer_info_t, agentOwner)", offset_of!(hsa::PointerInfo, owner)),
    ];
    let flags = vec![format!("-isystem{}", reference!("rocm/include").display())];
    assert_in_c("hsa", &["hsa/hsa_ext_amd.h"], flags, &values.map(|(name, value)| format!("{name} == {value}")));
}

#[test]
fn the_real_runtime_without_a_device_is_harmless() {
    let folder = reference!("rocm/lib");
    let mut job = Job::new("routes", &["host_messages_beside_an_empty_runtime"]).without_gpu();
    for rank in 0..2 {
        job = job.rank_env(rank, "LD_LIBRARY_PATH", folder.display());
    }
    let outcome = job.env("FERRY_TEST_RUNTIME", "hip").env("HIP_VISIBLE_DEVICES", -1).run();
    outcome.each_has("pinned_bytes", ..=0).each_has("device_bytes", ..=0).said_nothing();
}

#[test]
fn the_kernels_compile_with_hiprtc() {
    const MACHINE_AMDGPU: [u8; 2] = [224, 0];
    let compiler = Compiler::beside(&reference!(LIBRARY), 6).unwrap();
    // The low byte of an AMDGPU object's ELF flags names its processor.
    for (target, processor) in [("gfx90a:sramecc+:xnack-", 0x3f), ("gfx942:sramecc+:xnack+", 0x4c), ("gfx1100", 0x41)] {
        let option = CString::new(format!("--offload-arch={target}")).unwrap();
        for source in kernels::ALL {
            let code = compiler.compile(source, &[&option]);
            let code = code.unwrap_or_else(|error| panic!("{} for {target}: {error}", source.name));
            assert_eq!((&code[..4], &code[18..20], code[48]), (&b"\x7fELF"[..], &MACHINE_AMDGPU[..], processor));
        }
    }
}

/// The emulator has no caches, so the machine code is the only evidence.
#[test]
fn the_code_for_mi200_and_mi300_gets_past_the_l2_caches() {
    // First words of `buffer_invl2`, `buffer_inv sc0 sc1` and `flat_store_dwordx2 ... offset:8 sc0 sc1`.
    const MI200_DROPS_PEER_LINES: u32 = 0xe0a4_0000;
    const MI300_DROPS_PEER_LINES: u32 = 0xe0a4_c000;
    const MI300_STORES_SECOND_HALF_THROUGH: u32 = 0xde75_0008;
    let compiler = Compiler::beside(&reference!(LIBRARY), 6).unwrap();
    let count = |source, target, instruction: u32| {
        let code = compiler.compile(source, &[target]).unwrap();
        code.chunks(4).filter(|word| **word == instruction.to_le_bytes()).count()
    };
    for (target, drop) in
        [(c"--offload-arch=gfx90a", MI200_DROPS_PEER_LINES), (c"--offload-arch=gfx942", MI300_DROPS_PEER_LINES)]
    {
        // The copy kernel's other two belong to the fences of its reports and of its leaving.
        let counts = [&kernels::COPY, &kernels::PACK, &kernels::REDUCE].map(|source| count(source, target, drop));
        assert!(counts[0] >= 3 && counts[1] >= 1 && counts[2] >= 1, "{target:?}: {counts:?}");
    }
    assert!(count(&kernels::COPY, c"--offload-arch=gfx942", MI300_STORES_SECOND_HALF_THROUGH) >= 1);
}

/// A volatile load waits for each one before it, and costs most of the bandwidth.
#[test]
fn payload_loads_are_not_volatile() {
    // First words of `flat_load_dwordx4` with `nt`, and with `sc0 sc1`, as a volatile one has.
    const NON_TEMPORAL: u32 = 0xdc5e_0000;
    const VOLATILE: u32 = 0xde5d_0000;
    let compiler = Compiler::beside(&reference!(LIBRARY), 6).unwrap();
    let code = compiler.compile(&kernels::COPY, &[c"--offload-arch=gfx942"]).unwrap();

    let count = |instruction: u32| code.chunks(4).filter(|word| **word == instruction.to_le_bytes()).count();
    assert!(count(NON_TEMPORAL) >= 4 && count(VOLATILE) == 0, "{} and {}", count(NON_TEMPORAL), count(VOLATILE));
}

#[test]
fn the_emulators_header_agrees_with_rocms() {
    let (real, own) = (reference!("hip/include"), repository().join("emulator/include"));
    let header = fs::read_to_string(own.join("hip/hip_runtime_api.h")).unwrap();
    let functions: Vec<_> = header.lines().filter(|line| line.ends_with(");")).collect();
    let declarations = scratch("hip_declarations.h");
    fs::write(&declarations, functions.join("\n")).unwrap();
    let lines = header.lines().filter(|line| line.contains(" = ") || line.starts_with("#define"));
    let constants: Vec<_> =
        lines.filter_map(|line| line.split_whitespace().find(|word| word.starts_with("hip"))).collect();
    let values = |name, include: &Path| {
        let defines = [format!("-DDECLARATIONS={declarations:?}"), format!("-DCONSTANTS={}", constants.join(","))];
        let flags = [
            format!("-isystem{}", include.display()),
            "-D__HIP_PLATFORM_AMD__".into(),
            "tests/abi/hip_subset.c".into(),
        ];
        compile_and_run(name, defines.iter().chain(&flags))
    };
    assert_eq!(values("hip-subset-own", &own), values("hip-subset-real", &real));
    let exported = run_tool(Command::new("nm").arg("-D").arg(ferry().with_file_name("libamdhip64.so")));
    for function in functions.iter().filter_map(|line| line.split('(').next()?.rsplit([' ', '*']).next()) {
        assert!(exported.split([' ', '@', '\n']).any(|name| name == function), "the emulator lacks {function}");
    }
}
