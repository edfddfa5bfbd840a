//! The hooks on the BTLs of networks. They show ob1's ACKs and fragments to the pipeline, and keep device addresses away
//! from code that would read them with the CPU or register them with a network card.
//!
//! | BTL | Given a device pointer under an accelerator that it does not know | What ferry does |
//! |---|---|---|
//! | `tcp` | Copies through the accelerator | Adds the pipeline |
//! | `ofi` | Offers RDMA on device memory if the provider has `FI_HMEM`, but registers it only for accelerators named `cuda`, `rocm` or `ze` | Withdraws the offer, and refuses to register or fetch into a device address. ob1 then asks the sender to send |
//! | `uct` | Reads short contiguous data with the CPU, and crashes. Registers device memory as host memory | Packs such data itself, and refuses as for `ofi` |
//! | `usnic`, `ugni`, `portals4` | | The same refusal and the pipeline; never run |

use crate::device;
use crate::mca::{guard, guard_or_abort, stand_in};
use crate::ompi::Ompi;
use crate::ompi::abi::ERROR;
use crate::ompi::btl::*;
use crate::ompi::interposed::{NETWORK_GET, NETWORK_REGISTER, NETWORK_SEND, UCT_PREPARE_SOURCE};
use crate::ompi::ob1::*;
use std::ffi::{CStr, c_int, c_void};

const LOCAL: [&CStr; 3] = [c"self", c"sm", c"smcuda"];

/// # Safety
/// Called inside MPI_Init, after the BTLs are chosen and before they meet any peer.
pub unsafe fn install(ompi: &Ompi) {
    const INSTALLERS: [fn(&mut Module); NETWORKS.len()] =
        [hook::<0>, hook::<1>, hook::<2>, hook::<3>, hook::<4>, hook::<5>];
    let networks = ompi.btls().filter(|(name, _)| !LOCAL.contains(name));
    let hooked = networks.map(|(name, module)| {
        // SAFETY: the caller's promise means that nothing else uses the module.
        NETWORKS.iter().position(|known| *known == name).map(|index| INSTALLERS[index](unsafe { &mut *module }))
    });
    // SAFETY: the caller's promise.
    unsafe { super::start(ompi, hooked.filter(Option::is_none).count() == 0) };
}

/// The modules of a BTL share their entries, though some may lack one.
fn hook<const BTL: usize>(module: &mut Module) {
    module.flags &= !ACCELERATOR_RDMA;
    NETWORK_SEND[BTL].replace(&mut module.data_path.send, send::<BTL>);
    if let Some(entry) = &mut module.data_path.get {
        NETWORK_GET[BTL].replace(entry, get::<BTL>);
    }
    if let Some(entry) = &mut module.register {
        NETWORK_REGISTER[BTL].replace(entry, register::<BTL>);
    }
    if NETWORKS[BTL] == c"uct" {
        UCT_PREPARE_SOURCE.replace(&mut module.data_path.prepare_source, prepare_source);
    }
}

unsafe extern "C" fn send<const BTL: usize>(
    module: *mut Module,
    endpoint: Endpoint,
    descriptor: *mut Descriptor,
    tag: u8,
) -> c_int {
    // SAFETY: the descriptor is the caller's, and the tag says what its first segment is.
    unsafe {
        match tag {
            TAG_ACK => guard_or_abort(|| super::ask_for_pieces((*(*descriptor).segments).address.cast())),
            TAG_FRAGMENT => _ = guard_or_abort(|| super::see_fragment(module, endpoint, &*descriptor)),
            _ => {}
        }
        NETWORK_SEND[BTL].stock()(module, endpoint, descriptor, tag)
    }
}

/// btl/uct sends short contiguous data in place, wherever it is.
unsafe extern "C" fn prepare_source(
    module: *mut Module,
    endpoint: Endpoint,
    convertor: *mut Convertor,
    order: u8,
    header_bytes: usize,
    data_bytes: &mut usize,
    flags: u32,
) -> *mut Descriptor {
    // SAFETY: the arguments are ob1's, which asks for no more than a fragment holds.
    unsafe {
        if (*convertor).is_on_device() && (*convertor).is_contiguous() && *data_bytes > 0 {
            return with_host_data(module, endpoint, convertor, order, header_bytes, *data_bytes, flags)
                .unwrap_or_default();
        }
        UCT_PREPARE_SOURCE.stock()(module, endpoint, convertor, order, header_bytes, data_bytes, flags)
    }
}

fn is_on_device(address: usize) -> bool {
    device::has_met_a_buffer() && guard(true, || stand_in::is_stand_in(address) || device::classify(address).is_some())
}

/// ob1 registers the buffer of a long receive from host memory, to fetch into it. Refused, it asks the sender to send.
unsafe extern "C" fn register<const BTL: usize>(
    module: *mut Module,
    endpoint: Endpoint,
    address: usize,
    bytes: usize,
    flags: u32,
) -> usize {
    if is_on_device(address) {
        return 0;
    }
    // SAFETY: this function has replaced that one, and the arguments are its own.
    unsafe { NETWORK_REGISTER[BTL].stock()(module, endpoint, address, bytes, flags) }
}

/// The same, for a network that needs no registration.
unsafe extern "C" fn get<const BTL: usize>(
    module: *mut Module,
    endpoint: Endpoint,
    local: usize,
    remote: u64,
    local_handle: usize,
    remote_handle: usize,
    bytes: usize,
    flags: c_int,
    order: c_int,
    callback: GetCallback,
    context: usize,
    data: *mut c_void,
) -> c_int {
    if is_on_device(local) {
        return ERROR;
    }
    // SAFETY: this function has replaced that one, and the arguments are its own.
    unsafe {
        let get = NETWORK_GET[BTL].stock();
        get(module, endpoint, local, remote, local_handle, remote_handle, bytes, flags, order, callback, context, data)
    }
}
