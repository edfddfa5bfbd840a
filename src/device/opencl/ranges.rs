//! Which addresses are device memory. Core OpenCL cannot say, so SVM is registered; USM answers a query.

use super::context::DeviceContext;
use crate::device::Allocation;
use opencl_sys::*;
use std::collections::BTreeMap;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// The application's SVM.
    Registered,
    /// SVM that ferry allocated.
    Own,
    DeviceUsm,
    SharedUsm,
}

#[derive(Clone, Copy)]
pub struct Range {
    pub base: usize,
    pub size: usize,
    /// Zero for USM, which has none.
    pub id: u64,
    pub kind: Kind,
    pub owner: &'static DeviceContext,
}

impl Range {
    pub fn is_usm(&self) -> bool {
        matches!(self.kind, Kind::DeviceUsm | Kind::SharedUsm)
    }

    pub fn allocation(&self) -> Allocation {
        let Range { base, size, id, kind, owner } = *self;
        Allocation { base, size, id, device: owner.device(), is_managed: kind == Kind::SharedUsm, lives_on_host: false }
    }

    /// The device or shared USM around an address, in the context of one of `devices`.
    pub fn of_usm(devices: &[&'static DeviceContext], address: usize) -> Option<Range> {
        let ask = |owner: &DeviceContext, name: u32, bytes: usize| {
            let mut value = 0usize;
            // SAFETY: it writes at most a word, and does not touch the address.
            let status = unsafe { (owner.query_usm?)(owner.context, address, name, bytes, (&raw mut value).cast(), 0) };
            (status == CL_SUCCESS).then_some(value)
        };
        devices.chunk_by(|one, next| one.context == next.context).find_map(|context| {
            let first = *context.iter().find(|owner| owner.query_usm.is_some())?;
            let kind = match ask(first, CL_MEM_ALLOC_TYPE_INTEL, size_of::<u32>())? as u32 {
                CL_MEM_TYPE_DEVICE_INTEL => Kind::DeviceUsm,
                CL_MEM_TYPE_SHARED_INTEL => Kind::SharedUsm,
                _ => return None,
            };
            let [base, size, device] =
                [CL_MEM_ALLOC_BASE_PTR_INTEL, CL_MEM_ALLOC_SIZE_INTEL, CL_MEM_ALLOC_DEVICE_INTEL]
                    .map(|name| ask(first, name, size_of::<usize>()));
            // Shared memory need not belong to a device.
            let owner = context.iter().find(|owner| Some(owner.hardware.id) == device).unwrap_or(&first);
            Some(Range { base: base?, size: size?, id: 0, kind, owner })
        })
    }
}

/// Values for address ranges that do not overlap.
pub struct RangeMap<Value>(BTreeMap<usize, (usize, Value)>);

impl<Value> RangeMap<Value> {
    pub const fn new() -> Self {
        RangeMap(BTreeMap::new())
    }

    /// The last of the ranges that have a byte from `first` to `last`.
    pub fn find(&self, first: usize, last: usize) -> Option<&Value> {
        self.0.range(..=last).next_back().filter(|(_, (end, _))| *end >= first).map(|(_, (_, value))| value)
    }

    /// The range, from `first` to `last`, must be free.
    pub fn insert(&mut self, first: usize, last: usize, value: Value) {
        self.0.insert(first, (last, value));
    }

    pub fn remove(&mut self, first: usize) {
        self.0.remove(&first);
    }

    pub fn take_all(&mut self, is_wanted: impl Fn(&Value) -> bool) -> Vec<Value> {
        self.0.extract_if(.., |_, (_, value)| is_wanted(value)).map(|(_, (_, value))| value).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::RangeMap;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::seeded())]
        #[test]
        fn the_map_agrees_with_a_table_of_bytes(steps in prop::collection::vec((0..56usize, 0..8usize, any::<bool>()), 0..40)) {
            let (mut map, mut owners) = (RangeMap::new(), [None; 64]);
            for (first, more, removes) in steps {
                let last = first + more;
                let met = owners[first..=last].iter().rev().find_map(|owner| *owner);
                prop_assert_eq!(map.find(first, last).copied(), met);
                match met {
                    None => {
                        map.insert(first, last, first);
                        owners[first..=last].fill(Some(first));
                    }
                    Some(base) if removes => {
                        map.remove(base);
                        owners = owners.map(|owner| owner.filter(|other| *other != base));
                    }
                    Some(_) => {}
                }
            }
        }
    }
}
