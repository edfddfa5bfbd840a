//! The hooks on the BTLs of networks. They show ob1's ACKs and fragments to the pipeline, and keep device addresses away
//! from code that would read them with the CPU or register them with a network card.

use crate::device;
use crate::mca::{guard, guard_or_abort, stand_in};
use crate::ompi::Ompi;
use crate::ompi::abi::ERROR;
use crate::ompi::btl::*;
use crate::ompi::ob1::*;
use std::ffi::{CStr, c_int, c_void};
use std::sync::atomic::{AtomicPtr, Ordering::Acquire, Ordering::Release};

const NETWORKS: [&CStr; 6] = [c"tcp", c"ofi", c"uct", c"usnic", c"ugni", c"portals4"];
const UCT: usize = 2;
const LOCAL: [&CStr; 3] = [c"self", c"sm", c"smcuda"];

/// A BTL's own entries. Its modules share them, though some may lack one.
struct Stock {
    path: DataPath,
    register: Option<RegisterFn>,
}

static STOCK: [AtomicPtr<Stock>; NETWORKS.len()] = [const { AtomicPtr::new(std::ptr::null_mut()) }; _];

/// Returns whether every network in use is now hooked.
///
/// # Safety
/// Called inside MPI_Init, after the BTLs are chosen and before they meet any peer.
pub unsafe fn install(ompi: &Ompi) -> bool {
    const INSTALLERS: [unsafe fn(&mut Module); NETWORKS.len()] =
        [hook::<0>, hook::<1>, hook::<2>, hook::<3>, hook::<4>, hook::<5>];
    let networks = ompi.btls().filter(|(name, _)| !LOCAL.contains(name));
    let hooked = networks.map(|(name, module)| {
        // SAFETY: the caller's promise means that nothing else uses the module.
        NETWORKS.iter().position(|known| *known == name).map(|index| unsafe { INSTALLERS[index](&mut *module) })
    });
    hooked.filter(Option::is_none).count() == 0
}

unsafe fn hook<const BTL: usize>(module: &mut Module) {
    module.forget_accelerator_rdma();
    let path = &mut module.data_path;
    // A module may outlive one start of MPI and serve the next.
    if std::ptr::fn_addr_eq(path.send, send::<BTL> as SendFn) {
        return;
    }
    // SAFETY: it is null or was leaked below.
    let other = unsafe { STOCK[BTL].load(Acquire).as_ref() };
    let stock = Box::leak(Box::new(Stock {
        path: DataPath { get: path.get.or(other.and_then(|other| other.path.get)), ..*path },
        register: module.register.or(other.and_then(|other| other.register)),
    }));
    STOCK[BTL].store(stock, Release);
    path.send = send::<BTL>;
    path.get = path.get.and(Some(get::<BTL>));
    if BTL == UCT {
        path.prepare_source = prepare_source::<BTL>;
    }
    module.register = module.register.and(Some(register::<BTL>));
}

#[inline(always)]
fn stock<const BTL: usize>() -> &'static Stock {
    // SAFETY: it is set before the hooks that call this are installed, and never freed.
    unsafe { &*STOCK[BTL].load(Acquire) }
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
            TAG_ACK => guard_or_abort(|| super::offer_to_take_pieces((*(*descriptor).segments).address.cast())),
            TAG_FRAGMENT => _ = guard_or_abort(|| super::see_fragment(module, endpoint, &*descriptor)),
            _ => {}
        }
        (stock::<BTL>().path.send)(module, endpoint, descriptor, tag)
    }
}

/// btl/uct sends short contiguous data in place, wherever it is.
unsafe extern "C" fn prepare_source<const BTL: usize>(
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
            let packed = crate::mca::hooks::with_host_data;
            return packed(module, endpoint, convertor, order, header_bytes, *data_bytes, flags).unwrap_or_default();
        }
        (stock::<BTL>().path.prepare_source)(module, endpoint, convertor, order, header_bytes, data_bytes, flags)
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
    match stock::<BTL>().register.filter(|_| !is_on_device(address)) {
        // SAFETY: the caller's arguments.
        Some(register) => unsafe { register(module, endpoint, address, bytes, flags) },
        None => 0,
    }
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
    callback_data: *mut c_void,
) -> c_int {
    let Some(get) = stock::<BTL>().path.get.filter(|_| !is_on_device(local)) else { return ERROR };
    // SAFETY: the caller's arguments.
    unsafe {
        get(
            module,
            endpoint,
            local,
            remote,
            local_handle,
            remote_handle,
            bytes,
            flags,
            order,
            callback,
            context,
            callback_data,
        )
    }
}
