//! What a device says about itself.

use crate::call::{Out, Text, api};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::kernel::MAX_SHARED_BYTES;
use crate::settings::SETTINGS;

pub const MAX_THREADS_PER_BLOCK: i32 = 1024;
const NAME: &str = "ferry emulated GPU";

fn pci_bus(device: Device) -> i32 {
    0x10 + 8 * device.physical() as i32
}

fn pci_address(device: Device) -> String {
    format!("0000:{:02x}:00.0", pci_bus(device))
}

/// AMD's are 16 hexadecimal digits, as text.
fn uuid(device: Device) -> [u8; 16] {
    let digits = format!("fe771e00000000{:02x}", device.physical());
    std::array::from_fn(|index| digits.as_bytes()[index])
}

fn attribute(device: Device, attribute: i32) -> Result<i32> {
    Ok(match attribute {
        0 | 6 | 16 | 17 | 18 => 0,        // ECC, compute mode, integrated, multi-GPU board, watchdog
        2 => 2,                           // copy engines
        3 | 4 | 8 | 9 | 15 => 1,          // mapped host memory, concurrency, host atomics
        5 => 1_700_000,                   // clock in kHz
        10 | 11 | 13 | 65 | 66 | 89 => 0, // cooperative launch, pageable access, virtual memory
        19 => 8 << 20,                    // L2 cache
        23 => 9,                          // major compute capability
        24 | 78 | 85 | 88 => 1,           // managed memory, priorities, unified addresses, pools
        26..=28 | 56 => MAX_THREADS_PER_BLOCK, // block dimensions, threads in a block
        29..=31 | 58 => i32::MAX,         // grid dimensions, pitch
        57 => 2048,                       // threads on a multiprocessor
        59 => 4096,                       // memory bus width
        60 => 1_600_000,                  // memory clock in kHz
        61 | 68 | 69 => 0,                // minor compute capability, PCI device and domain
        63 => 4,                          // multiprocessors: few, so that callers launch small grids
        67 => pci_bus(device),            // PCI bus
        71 => 65536,                      // registers in a block
        74 => MAX_SHARED_BYTES as i32,    // shared memory in a block
        87 => 64,                         // warp size
        10011 => SETTINGS.large_bar.into(), // large BAR
        10013 | 10016 => 1,               // wait-value, fine-grained memory
        _ => return Err(Error::INVALID_VALUE),
    })
}

api! { Runtime:
    fn hipDeviceGetAttribute(out: Out<i32>, which: i32, ordinal: i32) {
        const HDP_FLUSH_REGISTERS: [i32; 2] = [10005, 10006];
        let device = Device::new(ordinal)?;
        if HDP_FLUSH_REGISTERS.contains(&which) {
            // HIP stores a whole pointer through the `int *`; null means that there is no such register.
            return out.cast().set(0_usize);
        }
        out.set(attribute(device, which)?)
    }

    fn hipDeviceGetName(out: Out<u8>, capacity: i32, ordinal: i32) {
        Device::new(ordinal)?;
        out.set_text(NAME, capacity)
    }

    fn hipDeviceGetPCIBusId(out: Out<u8>, capacity: i32, ordinal: i32) {
        let address = pci_address(Device::new(ordinal)?);
        out.set_text(&address, capacity)?;
        crate::error::require(capacity as usize > address.len(), Error::INVALID_VALUE)
    }

    fn hipDeviceGetByPCIBusId(out: Out<i32>, address: Text) {
        let address = address.get()?.to_string_lossy();
        let device = Device::all().find(|&device| pci_address(device).eq_ignore_ascii_case(&address));
        out.set(device.ok_or(Error::INVALID_VALUE)?.ordinal())
    }

    fn hipDeviceGetUuid(out: Out<[u8; 16]>, ordinal: i32) {
        out.set(uuid(Device::new(ordinal)?))
    }

    fn hipDeviceTotalMem(out: Out<usize>, ordinal: i32) {
        Device::new(ordinal)?;
        out.set(SETTINGS.memory)
    }
}
