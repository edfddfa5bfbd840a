//! Gets ob1 selected, and keeps the PML that Open MPI would have chosen running beside it.
//!
//! ucx and cm are taken off the framework's list once they are open. ob1's `init` then starts them, compares priorities
//! as Open MPI would, and answers with the router's table if one of them wins.

use super::pmls::{self, Pmls};
use super::{peers, proxy, router};
use crate::device::Backend;
use crate::mca::{component, guard, guard_or_abort};
use crate::ompi::Ompi;
use crate::ompi::abi::{ERROR, SUCCESS};
use crate::ompi::coll::{comm, mpi};
use crate::ompi::framework::{ComponentList, Framework, Listed};
use crate::ompi::interposed::{OB1_FINALIZE, OB1_INIT, PML_OPEN, PML_REGISTER};
use crate::ompi::pml::{OnProcesses, PmlComponent, Table};
use crate::ompi::process::Process;
use crate::settings;
use parking_lot::Mutex;
use std::ffi::c_int;
use std::path::Path;

const FRAMEWORK: &str = "ompi_pml_base_framework";
const SITE_PMLS: [&str; 2] = ["cm", "ucx"];

struct Selection {
    /// As the user or the site gave it.
    list: String,
    /// The `Listed` items that are off the framework's list. After ob1's `init`, only that of the one that runs.
    taken_out: Vec<usize>,
    /// The job is on one node, so they were not opened.
    is_left_out: bool,
    /// ob1's entry, in such a job.
    add_procs: Option<OnProcesses>,
}

static SELECTION: Mutex<Selection> =
    Mutex::new(Selection { list: String::new(), taken_out: Vec::new(), is_left_out: false, add_procs: None });

/// Of a list that names PMLs, Open MPI tries only the first.
fn considers(list: &ComponentList, name: &str) -> bool {
    list.included.first().map_or(!list.excluded.contains(&name), |first| *first == name)
}

fn considers_site_pml(list: &ComponentList) -> bool {
    settings::BESIDE_PML.is_on() && SITE_PMLS.iter().any(|name| considers(list, name))
}

fn with_ob1(mut list: ComponentList) -> ComponentList {
    list.excluded.retain(|name| *name != "ob1");
    if !list.included.is_empty() {
        list.included.retain(|name| *name != "ob1");
        list.included.insert(0, "ob1");
    }
    list
}

fn without_site_pmls(mut list: ComponentList) -> ComponentList {
    list.included.retain(|name| !SITE_PMLS.contains(name));
    if list.included.is_empty() {
        list.excluded.extend(SITE_PMLS);
    }
    list
}

/// # Safety
/// Open MPI is setting up or closing the framework, on this thread.
unsafe fn framework<'a>() -> &'a mut Framework {
    // SAFETY: the caller's promise.
    unsafe { &mut *mpi().framework(FRAMEWORK).expect("`join` has found it") }
}

/// Call once, before the framework is registered.
pub fn join(ompi: &Ompi) {
    // SAFETY: Open MPI registers frameworks on one thread.
    if let Some(framework) = ompi.framework(FRAMEWORK).map(|framework| unsafe { &mut *framework }) {
        PML_REGISTER.replace(&mut framework.register, Some(register));
        PML_OPEN.replace(&mut framework.open, Some(open));
    }
}

unsafe extern "C" fn register(flags: c_int) -> c_int {
    // SAFETY: this has replaced the framework's `register`.
    unsafe {
        guard((), || {
            let text = framework().list();
            let list = ComponentList::without_ferry(&text);
            if considers_site_pml(&list) && !considers(&list, "ob1") {
                framework().set_list(&with_ob1(list));
            }
            SELECTION.lock().list = text;
        });
        PML_REGISTER.stock().map_or(SUCCESS, |stock| stock(flags))
    }
}

/// Whether ob1 can serve this node with ferry. The BTLs are open by now.
fn can_serve_node(ompi: &Ompi) -> bool {
    // SAFETY: that framework is opened before the PML's.
    let has_btl =
        |name| ompi.framework("opal_btl_base_framework").and_then(|btls| unsafe { (*btls).find(name) }).is_some();
    component::is_selected()
        && has_btl("self")
        && has_btl("sm")
        && !comm::tolerates_faults()
        && !ompi.has_sparse_groups()
}

unsafe extern "C" fn open(flags: c_int) -> c_int {
    // SAFETY: this has replaced the framework's `open`, and components lie in writable memory.
    guard(ERROR, || unsafe {
        let text = SELECTION.lock().list.clone();
        let list = ComponentList::without_ferry(&text);
        let is_beside = considers_site_pml(&list) && can_serve_node(mpi());
        let is_left_out = is_beside && mpi().is_job_on_one_node() && !settings::START_SITE_PML.is_on();
        if is_left_out {
            framework().set_list(&without_site_pmls(with_ob1(list.clone())));
        } else if !is_beside && framework().list() != text {
            framework().set_list(&list);
        }
        let status = PML_OPEN.stock().map_or(ERROR, |stock| stock(flags));
        let Some(ob1) = framework().find("ob1").filter(|_| status == SUCCESS) else { return status };
        let ob1 = component_of(ob1 as usize);
        OB1_INIT.replace(&mut ob1.init, init);
        OB1_FINALIZE.replace(&mut ob1.finalize, finalize);

        let names = SITE_PMLS.into_iter().filter(|name| is_beside && considers(&list, name));
        let taken_out: Vec<_> = names.filter_map(|name| framework().find(name)).map(|listed| listed as usize).collect();
        taken_out.iter().for_each(|listed| framework().take_out(*listed as *mut Listed));
        *SELECTION.lock() = Selection { list: text, taken_out, is_left_out, add_procs: None };
        status
    })
}

/// # Safety
/// It is an item of the framework's list.
unsafe fn component_of<'a>(listed: usize) -> &'a mut PmlComponent {
    // SAFETY: the caller's promise.
    unsafe { &mut *(*(listed as *const Listed)).component.cast_mut().cast() }
}

unsafe extern "C" fn init(priority: &mut c_int, has_progress_threads: bool, has_threads: bool) -> *const Table {
    // SAFETY: this has replaced ob1's `init`, and does with the others what Open MPI's selection would.
    guard_or_abort(|| unsafe {
        let mut selection = SELECTION.lock();
        let start = |listed: &usize| {
            let mut priority = -1;
            let table = (component_of(*listed).init)(&mut priority, has_progress_threads, has_threads);
            (!table.is_null()).then_some((priority, *listed, table))
        };
        let started: Vec<_> = selection.taken_out.iter().filter_map(start).collect();
        let ob1 = OB1_INIT.stock()(priority, has_progress_threads, has_threads).as_ref();
        let text = selection.list.clone();
        let list = ComponentList::without_ferry(&text);
        let is_ob1_wanted = selection.is_left_out || considers(&list, "ob1");
        let best = started.iter().copied().max().filter(|best| ob1.is_some() && (!is_ob1_wanted || best.0 > *priority));

        // One that is still on the list has been left to Open MPI, and may yet win.
        let has_rival = SITE_PMLS.iter().any(|name| framework().find(name).is_some() && considers(&list, name));
        let is_loser = |listed: &usize| best.is_none_or(|best| best.1 != *listed);
        started.iter().filter(|it| is_loser(&it.1)).for_each(|it| _ = (component_of(it.1).finalize)());
        selection.taken_out.extract_if(.., |it| is_loser(it)).for_each(|it| framework().put_back(it as *mut Listed));
        if !has_rival {
            mpi().publish(peers::HAS_SITE_PML, best.is_some());
        }
        match (ob1, best) {
            (Some(ob1), Some((site_priority, listed, site))) => {
                *priority = site_priority;
                pmls::set(Some(pair(ob1, component_of(listed), site, has_threads)));
                router::table(pmls::get()).leak()
            }
            (Some(ob1), None) if selection.is_left_out => {
                selection.add_procs = Some(ob1.add_procs);
                Table { add_procs, ..*ob1 }.leak()
            }
            // A PML that was asked for and cannot run is an error, as it is without ferry.
            _ => ob1.filter(|_| is_ob1_wanted).map_or(std::ptr::null(), std::ptr::from_ref),
        }
    })
}

/// # Safety
/// The table is the component's, which has been started.
unsafe fn pair(ob1: &Table, component: &PmlComponent, site: *const Table, has_threads: bool) -> Pmls {
    let (ompi, name) = (mpi(), component.base.name().to_string_lossy());
    let mtl = ompi.mtl().filter(|_| name == "cm");
    let takes = |backend: &Backend| match mtl {
        // A provider says so even if libfabric knows no GPU, so the build must vouch for it.
        Some((_, mtl)) => mtl.takes_device_memory && ompi.was_built_for(*backend),
        // SAFETY: the caller's promise.
        None => unsafe { ompi.ucx_takes(site, *backend) },
    };
    let under = mtl.map(|(_, mtl)| format!(" with mtl/{}", mtl.base.name().to_string_lossy()));
    Pmls {
        ob1: *ob1,
        // SAFETY: the caller's promise.
        site: unsafe { *site },
        name: format!("pml/{name}{}", under.unwrap_or_default()),
        mtl: mtl.map(|(module, _)| module),
        backends: Backend::ALL.into_iter().filter(takes).collect(),
        has_threads,
        index_offset: ompi.index_offset(),
    }
}

/// For a job on one node, which may meet processes on others later.
unsafe extern "C" fn add_procs(processes: *const *const Process, count: usize) -> c_int {
    // SAFETY: this has replaced ob1's entry, and the arguments are its own.
    guard_or_abort(|| unsafe {
        let (stock, list) = Some(SELECTION.lock()).map(|it| (it.add_procs, it.list.clone())).unwrap_or_default();
        let has_cards =
            |class| Path::new("/sys/class").join(class).read_dir().is_ok_and(|mut all| all.next().is_some());
        let is_remote =
            |index| (**processes.add(index)).job != mpi().own_job() && !(**processes.add(index)).is_on_node();
        if (0..count).any(is_remote)
            && (!considers(&ComponentList::without_ferry(&list), "ob1")
                || ["infiniband", "cxi"].into_iter().any(has_cards))
        {
            peers::warn_of_slow_network("the site's PML");
        }
        stock.map_or(ERROR, |stock| stock(processes, count))
    })
}

unsafe extern "C" fn finalize() -> c_int {
    // SAFETY: this has replaced ob1's `finalize`, and the framework closes what is put back.
    guard(ERROR, || unsafe {
        for listed in std::mem::take(&mut SELECTION.lock().taken_out) {
            (component_of(listed).finalize)();
            framework().put_back(listed as *mut Listed);
            peers::forget_all();
            proxy::shut_down();
        }
        pmls::set(None);
        OB1_FINALIZE.stock()()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_keep_what_is_not_about_these_pmls() {
        for (given, on_many_nodes, on_one) in [
            ("", "", "^cm,ucx"),
            ("ucx", "ob1,ucx", "ob1"),
            ("cm, ob1,monitoring", "ob1,cm,monitoring", "ob1,monitoring"),
            ("^ob1,v", "^v", "^v,cm,ucx"),
        ] {
            let list = with_ob1(ComponentList::without_ferry(given));
            assert_eq!(list.text().to_str(), Ok(on_many_nodes));
            assert_eq!(without_site_pmls(list).text().to_str(), Ok(on_one));
        }
        for (given, is_considered) in
            [("ob1", false), ("ob1,ucx", false), ("^ucx,cm", false), ("^ucx", true), ("cm", true)]
        {
            assert_eq!(considers_site_pml(&ComponentList::without_ferry(given)), is_considered, "{given}");
        }
    }
}
