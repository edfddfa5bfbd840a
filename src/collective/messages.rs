//! A collective that only moves data, as one rank's messages. Every route for such a call starts from these.

use crate::Lock;
use crate::datatype::Elements;
use crate::node::EarlierWork;
use crate::ompi::coll::{Call, Group, IN_PLACE, Kind, PROC_NULL, Retained, neighbors};
use std::ffi::c_int;

/// The two sides of a rank.
pub const SENT: usize = 0;
pub const RECEIVED: usize = 1;

#[derive(Clone, Copy)]
pub struct Message {
    /// It may be empty.
    pub data: Elements,
    pub peer: c_int,
    /// In a grid both neighbours along an axis may be one rank. What goes down arrives from above.
    pub direction: c_int,
}

/// Kept from one collective to the next, so that none allocates.
#[derive(Default)]
struct Lists {
    sides: [Vec<Message>; 2],
    /// The application may free them while the collective is under way.
    datatypes: Vec<Retained>,
}

// SAFETY: handles are not tied to a thread.
unsafe impl Send for Lists {}
// SAFETY: nothing is changed through a shared reference.
unsafe impl Sync for Lists {}

static SPARE_LISTS: Lock<Vec<Lists>> = Lock::new(Vec::new());

pub struct Messages {
    lists: Lists,
    /// What is received replaces what is sent.
    pub is_replacing: bool,
}

impl Messages {
    /// # Safety
    /// The call is valid, on an intracommunicator with that group, and its buffers are valid whenever these are used.
    pub unsafe fn new(call: &Call, group: Group) -> Messages {
        use Kind::*;
        // SAFETY: the caller's promise.
        let ([sent, received], neighbors) =
            unsafe { (call.buffers(group), call.kind.is_among_neighbors().then(|| neighbors(call.comm, group.rank))) };
        let is_in_place = call.send == IN_PLACE || call.receive == IN_PLACE || call.kind == Bcast;
        let is_replacing = is_in_place && matches!(call.kind, Alltoall | Alltoallv | Alltoallw);
        let gathers_own = is_in_place && matches!(call.kind, Allgather | Allgatherv);
        let has_only_root = [matches!(call.kind, Gather | Gatherv), matches!(call.kind, Bcast | Scatter | Scatterv)];
        let Lists { mut sides, mut datatypes } = SPARE_LISTS.lock().pop().unwrap_or_default();
        let mut last_type = None;
        for (side, blocks) in [if is_replacing || gathers_own { received } else { sent }, received].iter().enumerate() {
            let Some(blocks) = blocks else { continue };
            let mut add = |index: usize, peer: c_int, direction: usize| {
                let data = blocks.get(if gathers_own && side == SENT { group.rank } else { index });
                let data = data
                    .filter(|data| data.count > 0 && data.bytes() > 0 && !(is_in_place && peer == group.rank as c_int));
                let new_type = data.map(|data| data.datatype).filter(|it| last_type.replace(*it) != Some(*it));
                // SAFETY: the caller's promise.
                datatypes.extend(new_type.map(|it| unsafe { Retained::new(it.address()) }));
                sides[side].push(Message {
                    data: data.unwrap_or(Elements::of_bytes(0, 0)),
                    peer,
                    direction: direction as c_int,
                });
            };
            match &neighbors {
                Some((lists, is_grid)) => {
                    let present = lists[side].iter().enumerate().filter(|(_, peer)| **peer != PROC_NULL);
                    present.for_each(|(index, peer)| add(index, *peer, if *is_grid { (index + side) % 2 } else { 0 }));
                }
                None if has_only_root[side] => add(0, call.root, 0),
                None => (0..group.size).for_each(|rank| add(rank, rank as c_int, 0)),
            }
        }
        Messages { lists: Lists { sides, datatypes }, is_replacing }
    }

    /// A side has no message, one for the root, one for each rank in their order, or one for each neighbour.
    pub fn of(&self, side: usize) -> &[Message] {
        &self.lists.sides[side]
    }

    pub fn with_data(&self, side: usize) -> impl Iterator<Item = &Message> + Clone {
        self.of(side).iter().filter(|message| message.data.count > 0)
    }

    /// What the call must follow.
    pub fn earlier_work(&self) -> EarlierWork {
        EarlierWork::on([SENT, RECEIVED].into_iter().filter_map(|side| self.with_data(side).next()?.data.engine()))
    }

    pub fn all(&self) -> impl Iterator<Item = &Message> {
        self.with_data(SENT).chain(self.with_data(RECEIVED))
    }
}

impl Drop for Messages {
    fn drop(&mut self) {
        self.lists.sides.iter_mut().for_each(Vec::clear);
        self.lists.datatypes.clear();
        SPARE_LISTS.lock().push(std::mem::take(&mut self.lists));
    }
}
