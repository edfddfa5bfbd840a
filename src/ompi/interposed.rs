//! Everything of Open MPI's that ferry replaces, wraps or subclasses.
//!
//! Only a row of the table can make a `Replaced` or a `ClassName`, and an unused one is a warning. Tests hold the table
//! against docs/architecture.md, and against the files that export a symbol or use a row's items.

use super::btl::*;
use super::{framework, part, pml};
use std::ffi::CStr;
use std::marker::PhantomData;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

/// A row is what, when and why; the files that do it; the pointers that they save; and the subclasses that they make.
macro_rules! table {
    ($(
        $what:literal $when:literal $why:literal in $($file:literal),+
        $(saves { $($saved:ident $([$count:expr])?: $type:ty),* })? $(names { $($class:ident: $name:literal),* })?;
    )*) => {
        pub const TABLE: &[([&str; 3], &[&str])] = &[$(([$what, $when, $why], &[$($file),+])),*];
        $($($(table!(@saved $saved $type $(, $count)?);)*)?)*
        $($($(pub(crate) const $class: ClassName = ClassName($name);)*)?)*
    };
    (@saved $name:ident $type:ty) => { pub(crate) static $name: Replaced<$type> = Replaced::new(); };
    (@saved $name:ident $type:ty, $count:expr) => {
        pub(crate) static $name: [Replaced<$type>; $count] = [const { Replaced::new() }; _];
    };
}

table! {
    "`opal_init_util`" "When preloaded" "A build without dlopen loads no component files" in "mca/preload.rs";

    "`MPI_` and `PMPI_` functions that pack, replace a buffer, read or write a file, or give a communicator info" "When preloaded"
    "They touch the buffer before any component is called, and a component cannot refuse a key" in "mca/profiling/mod.rs";

    "`framework_register`, the built-in components and the user's list of coll and osc" "The accelerator registers"
    "Device buffers need both components, whatever the list says" in "mca/frameworks.rs"
    saves { FRAMEWORK_REGISTER[2]: Option<framework::Register> };

    "`framework_register`, `framework_open`, the user's list and the list of components of pml; ob1's `pmlm_init` and `pmlm_finalize`"
    "The accelerator registers; pml opens" "ob1 is selected, with a table that gives peers on other nodes to the site's PML"
    in "mca/site/select.rs"
    saves { PML_REGISTER: Option<framework::Register>, PML_OPEN: Option<framework::Register>,
            OB1_INIT: pml::Init, OB1_FINALIZE: pml::Finalize };

    "ob1's four callbacks for new messages; the progress callback of the site's PML" "Beside a site's PML"
    "Neither PML is polled in vain while the other has the traffic" in "mca/site/polling.rs"
    saves { ON_HEADER[4]: ReceiveCallback };

    "A subclass of the request" "Beside a site's PML"
    "A receive from any source may end in either PML, and a staged one ends after the PML's" in "mca/site/proxy.rs"
    names { PROXY_CLASS: c"ferry_proxy_request_t" };

    "The accelerator's table; subclasses of its stream, event and IPC handles" "Selection; each object's creation"
    "Open MPI's way to device memory. The first stream holds the hooks on the BTLs"
    in "mca/accelerator/mod.rs", "mca/accelerator/streams.rs", "mca/accelerator/events.rs", "mca/accelerator/ipc.rs"
    names { STREAM_CLASS: c"ferry_stream_t", EVENT_CLASS: c"ferry_event_t",
            MEMORY_HANDLE_CLASS: c"ferry_ipc_handle_t", EVENT_HANDLE_CLASS: c"ferry_ipc_event_handle_t" };

    "The selected accelerator's name; the flags of ROCm and CUDA support; the two `MPIX_Query_` functions"
    "ob1's first stream, the first communicator, or in ompi_info; when preloaded"
    "Applications and their builds ask whether MPI takes device buffers, even before MPI_Init" in "mca/support.rs";

    "`btl_prepare_src`, `btl_send`, `btl_sendi` and `btl_get` of `sm` and `self`" "ob1's first stream, until its release"
    "ferry moves a device message once ob1 has matched it" in "mca/hooks.rs"
    saves { LOCAL_PATHS[2]: &DataPath };

    "`btl_send`, `btl_get`, `btl_register_mem` and the accelerator RDMA flags of network BTLs; `btl_prepare_src` of `uct`"
    "ob1's first stream" "Long device messages are pipelined, and no network sees a device address" in "mca/network/btls.rs"
    saves { NETWORK_SEND[NETWORKS.len()]: SendFn, NETWORK_GET[NETWORKS.len()]: GetFn,
            NETWORK_REGISTER[NETWORKS.len()]: RegisterFn, UCT_PREPARE_SOURCE: PrepareFn };

    "`bml_register`, and through it ob1's ACK callback; the callback of one unused BTL tag" "ob1's first stream"
    "An ACK says whether the receiver takes the message over. The tag announces a pipelined one"
    in "mca/acks.rs", "mca/network/mod.rs"
    saves { BML_SUBSCRIBE: SubscribeFn, ON_ACK: ReceiveCallback };

    "`btl_add_procs` of `self`" "ob1's first stream, for one call"
    "It is the first call after the PML's table has been filled" in "mca/pml.rs"
    saves { ADD_PROCS: AddProcsFn };

    "The eight sends and receives of `mca_pml`; a subclass of `ompi_datatype_t`" "That `btl_add_procs`; each derived device buffer"
    "ob1 would copy a derived type block by block, and knows of no stream" in "mca/pml.rs", "mca/stand_in.rs"
    saves { IRECV_INIT: pml::Receive, IRECV: pml::Receive, RECV: pml::Receive, ISEND_INIT: pml::StartSend,
            ISEND: pml::StartSend, SEND: pml::BlockingSend, IMRECV: pml::ReceiveProbed, MRECV: pml::ReceiveProbed }
    names { STAND_IN_CLASS: c"ferry_stand_in_t" };

    "`req_start` of a persistent send or receive on an ordered communicator" "Each such request"
    "Each start follows the stream"
        in "mca/ordered.rs" saves { PERSISTENT_START: part::Start };

    "`part_psend_init`; `req_start` of a partitioned device send" "That `btl_add_procs`; each such request"
    "A restart would count partitions as sent that are not ready" in "mca/partitions.rs"
    saves { PARTITIONED_INIT: part::SendInit, PARTITIONED_START: part::Start };

    "`pml_add_comm`; a communicator's `ompi_comm_coll_preference`" "coll starts; each communicator's selection"
    "ferry's module must be on top, whatever the priorities" in "mca/coll/mod.rs"
    saves { ADD_COMM: pml::AddComm };

    "A communicator's table of collectives; subclasses of the coll module and request" "Each communicator; each request"
    "Stock modules reduce with the CPU" in "mca/coll/mod.rs", "ompi/coll/table.rs", "ompi/coll/request.rs"
    names { COLL_MODULE_CLASS: c"ferry_coll_module_t", COLL_REQUEST_CLASS: c"ferry_coll_request_t" };

    "A window's table of functions, and its class" "Each window"
    "Stock components cannot reach device memory, and a window has no field for ferry's state"
    in "mca/osc.rs", "ompi/osc/stock.rs";
}

/// The name of a subclass.
pub struct ClassName(pub(super) &'static CStr);

/// A pointer of Open MPI's that one of ferry's has taken the place of. It is saved anew each time that MPI starts, since a
/// component's library may have been loaded elsewhere by then.
pub(crate) struct Replaced<Pointer>(AtomicPtr<()>, PhantomData<Pointer>);

impl<Pointer: Copy> Replaced<Pointer> {
    const fn new() -> Self {
        const { assert!(size_of::<Pointer>() == size_of::<*mut ()>()) };
        Replaced(AtomicPtr::new(std::ptr::null_mut()), PhantomData)
    }

    fn erase(pointer: Pointer) -> *mut () {
        // SAFETY: every type in the table is a pointer.
        unsafe { std::mem::transmute_copy(&pointer) }
    }

    pub fn save(&self, stock: Pointer) {
        self.0.store(Self::erase(stock), Relaxed);
    }

    /// Does nothing if the entry has been replaced already.
    pub fn replace(&self, entry: &mut Pointer, own: Pointer) {
        if Self::erase(*entry) != Self::erase(own) {
            self.save(*entry);
            *entry = own;
        }
    }

    /// # Safety
    /// It has been saved, as it has wherever its replacement runs.
    #[inline(always)]
    pub unsafe fn stock(&self) -> Pointer {
        // SAFETY: only `save` stores anything.
        unsafe { std::mem::transmute_copy(&self.0.load(Relaxed)) }
    }
}
