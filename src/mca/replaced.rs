//! A function of Open MPI's that one of ferry's has taken the place of.

use std::marker::PhantomData;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// It is saved anew each time that MPI starts, since a component's library may have been loaded elsewhere by then.
pub struct Replaced<Function>(AtomicUsize, PhantomData<Function>);

impl<Function: Copy> Replaced<Function> {
    /// # Safety
    /// `Function` is a function pointer.
    pub const unsafe fn new() -> Self {
        Replaced(AtomicUsize::new(0), PhantomData)
    }

    fn address(function: Function) -> usize {
        const { assert!(size_of::<Function>() == size_of::<usize>()) };
        // SAFETY: promised to `new`.
        unsafe { std::mem::transmute_copy(&function) }
    }

    /// Does nothing if the entry has been replaced already.
    pub fn replace(&self, entry: &mut Function, own: Function) {
        let stock = Self::address(std::mem::replace(entry, own));
        if stock != Self::address(own) {
            self.0.store(stock, Relaxed);
        }
    }

    #[inline(always)]
    pub fn get(&self) -> Option<Function> {
        let address = self.0.load(Relaxed);
        // SAFETY: only `replace` stores anything but zero.
        (address != 0).then(|| unsafe { std::mem::transmute_copy(&address) })
    }
}

/// Declares statics of that type.
macro_rules! replaced {
    ($($name:ident: $function:ty;)*) => {$(
        // SAFETY: the type is that of an entry in one of Open MPI's tables of functions.
        static $name: $crate::mca::replaced::Replaced<$function> = unsafe { $crate::mca::replaced::Replaced::new() };
    )*};
}
pub(super) use replaced;
