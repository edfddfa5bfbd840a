//! Finds the anonymous file that the processes of one job share.
//!
//! Each process announces its descriptor in the name of an abstract socket, which nobody ever connects to. The
//! kernel drops both the names and the file with their last process, so even SIGKILL leaves nothing behind.

use std::ffi::CString;
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::Duration;
use std::{env, io, process, thread};

pub struct Job {
    pub file: File,
    _announcement: UnixDatagram,
}

impl Job {
    /// Opens the job's file, or creates it with `length` bytes of zeros.
    pub fn join(length: u64) -> io::Result<Self> {
        let name = format!("ferry-emulator-{:016x}", identity());
        let _only_one_joins = loop {
            match claim(&name) {
                Err(error) if error.kind() == io::ErrorKind::AddrInUse => thread::sleep(Duration::from_millis(1)),
                claimed => break claimed?,
            }
        };
        let file = match find(&name)? {
            Some(file) => file,
            None => create(&name, length)?,
        };
        let announcement = claim(&format!("{name}/proc/{}/fd/{}", process::id(), file.as_raw_fd()))?;
        Ok(Self { file, _announcement: announcement })
    }
}

/// Equal in all processes of a job.
fn identity() -> u64 {
    // What follows the @ tells spawned processes from their parents.
    let launcher = || Some(env::var("PMIX_NAMESPACE").ok()?.split('@').next()?.to_owned());
    // SAFETY: neither call has a precondition.
    let (user, group) = unsafe { (libc::geteuid(), libc::getpgrp()) };
    let mut hasher = DefaultHasher::new();
    (user, env::var("FERRY_EMULATOR_JOB").ok().or_else(launcher).ok_or(group)).hash(&mut hasher);
    hasher.finish()
}

fn claim(name: &str) -> io::Result<UnixDatagram> {
    UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(name)?)
}

fn find(name: &str) -> io::Result<Option<File>> {
    // The listing can skip a line when other sockets close while it is read, so a miss is confirmed.
    const ATTEMPTS: usize = 3;
    for _ in 0..ATTEMPTS {
        let sockets = fs::read("/proc/net/unix")?;
        let sockets = String::from_utf8_lossy(&sockets);
        let mut paths = sockets.lines().filter_map(|line| Some(line.split_once(name)?.1));
        let found = paths.find_map(|path| {
            // A forked child keeps an announcement alive after its process id has gone to someone else.
            fs::read_link(path).ok().filter(|target| target.to_string_lossy().contains(name))?;
            File::options().read(true).write(true).open(path).ok()
        });
        if found.is_some() {
            return Ok(found);
        }
    }
    Ok(None)
}

fn create(name: &str, length: u64) -> io::Result<File> {
    let name = CString::new(name)?;
    // SAFETY: the name is a C string.
    let descriptor = unsafe { libc::memfd_create(name.as_ptr(), libc::MFD_CLOEXEC) };
    if descriptor < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the descriptor is new, so nothing else owns it.
    let file = unsafe { File::from_raw_fd(descriptor) };
    file.set_len(length)?;
    Ok(file)
}
