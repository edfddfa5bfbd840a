//! The globals through which Open MPI finds components, and says which accelerator it has.

use super::abi::{Component, List, ListItem, padded};
use super::{Ompi, Release};
use crate::device::Backend;
use std::ffi::{CStr, CString, c_char, c_int, c_void};

/// The front of `mca_base_framework_t`.
#[repr(C)]
pub struct Framework {
    names: [usize; 3],
    /// Runs when the user's list of components has been read, and before any is loaded.
    pub register: Option<Register>,
    /// Filters the components by that list again, and opens them.
    pub open: Option<Register>,
    close_and_counts: [usize; 2],
    /// Ends in null. In 5.0 an entry points to a component, and in 6.0 to a pointer to one.
    pub built_in: *const *const c_void,
    /// That list. It is null or comes from malloc.
    pub selection: *mut c_char,
    verbosity_and_output: [c_int; 2],
    /// Of `Listed` items.
    pub components: List,
}

#[repr(C)]
pub struct Listed {
    item: ListItem,
    pub component: *const Component,
}

pub type Register = unsafe extern "C" fn(c_int) -> c_int;

/// Names of components with commas between. From one that starts with `^` on, they are excluded.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ComponentList<'a> {
    pub included: Vec<&'a str>,
    pub excluded: Vec<&'a str>,
}

impl<'a> ComponentList<'a> {
    pub fn without_ferry(text: &'a str) -> Self {
        let (included, excluded) = text.split_once('^').unwrap_or((text, ""));
        let names = |part: &'a str| {
            part.split(',')
                .map(|name| name.trim_matches([' ', '^']))
                .filter(|name| !matches!(*name, "" | "ferry"))
                .collect()
        };
        ComponentList { included: names(included), excluded: names(excluded) }
    }

    pub fn text(&self) -> CString {
        let excluded = (!self.excluded.is_empty()).then(|| format!("^{}", self.excluded.join(",")));
        CString::new(self.included.iter().copied().chain(excluded.as_deref()).collect::<Vec<_>>().join(","))
            .unwrap_or_default()
    }
}

impl Framework {
    /// Changes the user's list so that it selects ferry too. One that only excludes is left alone if it `may_exclude` ferry.
    ///
    /// # Safety
    /// Called from the framework's `register`.
    pub unsafe fn select_ferry(&mut self, may_exclude: bool) {
        // SAFETY: the caller's promise.
        let text = unsafe { self.list() };
        let mut list = ComponentList::without_ferry(&text);
        if text.is_empty() || (may_exclude && text.contains('^')) {
            return;
        }
        list.included.extend((!text.trim().is_empty() && !text.contains('^')).then_some("ferry"));
        // SAFETY: the caller's promise.
        unsafe { self.set_list(&list) };
    }

    /// # Safety
    /// The framework is registered, or this is its `register`.
    pub unsafe fn list(&self) -> String {
        // SAFETY: the caller's promise means that the list has been set.
        let text = (!self.selection.is_null()).then(|| unsafe { CStr::from_ptr(self.selection) });
        text.unwrap_or_default().to_string_lossy().into_owned()
    }

    /// # Safety
    /// As for `list`.
    pub unsafe fn set_list(&mut self, list: &ComponentList) {
        // SAFETY: Open MPI frees the string when it closes the framework.
        unsafe { libc::free(std::mem::replace(&mut self.selection, libc::strdup(list.text().as_ptr())).cast()) };
    }

    /// # Safety
    /// The framework is registered.
    pub unsafe fn find(&self, name: &str) -> Option<*mut Listed> {
        // SAFETY: the caller's promise.
        let has_name = |listed: &&Listed| unsafe { (*listed.component).name().to_bytes() == name.as_bytes() };
        // SAFETY: as above.
        unsafe { self.components.items() }.find(has_name).map(|listed| std::ptr::from_ref(listed).cast_mut())
    }

    /// Hides a component from Open MPI, which then neither starts nor closes it.
    ///
    /// # Safety
    /// It is on this framework's list, which nothing is walking.
    pub unsafe fn take_out(&mut self, listed: *mut Listed) {
        // SAFETY: the caller's promise.
        unsafe {
            let ListItem { next, previous, .. } = (*listed).item;
            ((*previous.cast_mut()).next, (*next.cast_mut()).previous) = (next, previous);
        }
        self.components.length -= 1;
    }

    /// At the front, so that a walk that is under way does not come to it.
    ///
    /// # Safety
    /// It was taken out of this framework.
    pub unsafe fn put_back(&mut self, listed: *mut Listed) {
        let (sentinel, own) = (&raw mut self.components.sentinel, listed.cast::<ListItem>());
        // SAFETY: the caller's promise.
        unsafe {
            ((*own).previous, (*own).next) = (sentinel, (*sentinel).next);
            ((*(*own).next.cast_mut()).previous, (*sentinel).next) = (own, own);
        }
        self.components.length += 1;
    }
}

fn stock_name(backend: Backend) -> Option<&'static str> {
    match backend {
        Backend::Hip => Some("rocm"),
        Backend::Cuda => Some("cuda"),
        Backend::OpenCl => None,
    }
}

impl Ompi {
    pub fn framework(&self, name: &str) -> Option<*mut Framework> {
        self.symbol(name).map(<*mut c_void>::cast)
    }

    /// Adds a component to those that were linked into a framework, which Open MPI opens without dlopen. A file of the
    /// same component is then passed over.
    ///
    /// # Safety
    /// `framework` names a framework that is not yet registered, and `component` is one of its kind that never goes away.
    pub unsafe fn build_in(&self, framework: &str, component: *const Component) {
        let Some(framework) = self.framework(framework) else { return };
        let entry = match Release::current() {
            Release::V5 => component.cast(),
            Release::V6 => Box::into_raw(Box::new(component)).cast_const().cast(),
        };
        // SAFETY: the list ends in null, and the caller's promise means that nothing is reading it.
        unsafe {
            let stock = (*framework).built_in;
            let stock = (0..).map_while(|index| stock.as_ref().map(|_| *stock.add(index)).filter(|at| !at.is_null()));
            (*framework).built_in = stock.chain([entry, std::ptr::null()]).collect::<Vec<_>>().leak().as_ptr();
        }
    }

    /// Sets what MPIX_Query_rocm_support and MPIX_Query_cuda_support answer. The first reads two flags, and the second
    /// the name in Open MPI's copy of the selected component.
    pub fn declare_support(&self, backend: Backend) {
        match backend {
            Backend::Hip => {
                let flags = ["opal_rocm_runtime_initialized", "opal_built_with_rocm_support"];
                for flag in flags.into_iter().filter_map(|flag| self.symbol(flag)) {
                    // SAFETY: both are C bools.
                    unsafe { flag.cast::<bool>().write(true) };
                }
            }
            Backend::Cuda => self.take_stock_name(backend),
            Backend::OpenCl => {}
        }
    }

    /// Gives Open MPI's copy of the selected component the name of its own one for this back end.
    pub fn take_stock_name(&self, backend: Backend) {
        if let Some((selected, name)) = self.symbol("opal_accelerator_base_selected_component").zip(stock_name(backend))
        {
            // SAFETY: it is a whole component.
            unsafe { (*selected.cast::<Component>()).name = padded(name) };
        }
    }

    /// It is a C bool.
    fn built_for_flag(&self, backend: Backend) -> Option<*mut bool> {
        self.symbol(&format!("opal_built_with_{}_support", stock_name(backend)?)).map(<*mut c_void>::cast)
    }

    pub fn was_built_for(&self, backend: Backend) -> bool {
        // SAFETY: it is Open MPI's variable.
        self.built_for_flag(backend).is_some_and(|flag| unsafe { flag.read() })
    }

    pub fn declare_built_for(&self, backend: Backend) {
        // SAFETY: as above.
        self.built_for_flag(backend).inspect(|flag| unsafe { flag.write(true) });
    }
}

#[cfg(test)]
mod tests {
    use super::ComponentList;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn only_ferry_leaves_a_list(
            included in prop::collection::vec("han|ferry|ucc", 0..4), excluded in prop::collection::vec("sm|ferry", 0..4),
        ) {
            let included: Vec<_> = included.iter().map(String::as_str).collect();
            let excluded: Vec<_> = excluded.iter().map(String::as_str).collect();
            let mut list = ComponentList { included, excluded };
            let text = list.text().into_string().unwrap();
            list.included.retain(|name| *name != "ferry");
            list.excluded.retain(|name| *name != "ferry");
            prop_assert_eq!(ComponentList::without_ferry(&text), list);
        }
    }
}
