//! What a device says about itself.

use crate::call::{Out, Text, api};
use crate::device::Device;
use crate::error::{Error, require};
use crate::kernel::MAX_SHARED_BYTES;
use crate::settings::SETTINGS;

pub const MAX_THREADS_PER_BLOCK: i32 = 1024;
const NAME: &str = "ferry emulated GPU";

const OLD_PROPERTIES_BYTES: usize = 792;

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

/// The `int` attributes: number, value, and offset in ROCm 5's and in ROCm 6's `hipDeviceProp_t` (0: not there).
fn attributes(device: Device) -> impl Iterator<Item = (i32, i32, [usize; 2])> {
    [
        (0, 0, [740, 580]),                              // ECC
        (2, 2, [0, 600]),                                // copy engines
        (3, 1, [388, 400]),                              // can map host memory
        (4, 0, [0, 684]),                                // registered memory keeps its host address
        (5, 1_700_000, [308, 348]),                      // clock in kHz
        (6, 0, [348, 404]),                              // compute mode
        (8, 1, [360, 576]),                              // concurrent kernels
        (9, 1, [780, 676]),                              // concurrent managed access
        (10, 0, [656, 688]),                             // cooperative launch
        (15, 1, [0, 664]),                               // atomics on host memory
        (16, 0, [652, 396]),                             // integrated
        (17, 0, [384, 656]),                             // multi-GPU board
        (18, 0, [736, 392]),                             // kernel watchdog
        (19, 8 << 20, [340, 616]),                       // L2 cache
        (23, 9, [328, 360]),                             // major compute capability
        (24, 1, [772, 652]),                             // managed memory
        (26, MAX_THREADS_PER_BLOCK, [284, 324]),         // block x
        (27, 1, [288, 328]),                             // block y
        (28, 1, [292, 332]),                             // block z
        (29, i32::MAX, [296, 336]),                      // grid x
        (30, 1, [300, 340]),                             // grid y
        (31, 1, [304, 344]),                             // grid z
        (56, MAX_THREADS_PER_BLOCK, [280, 320]),         // threads in a block
        (57, 2048, [344, 624]),                          // threads on a multiprocessor
        (58, i32::MAX, [712, 312]),                      // pitch
        (59, 4096, [316, 612]),                          // memory bus width
        (60, 1_600_000, [312, 608]),                     // memory clock in kHz
        (61, 0, [332, 364]),                             // minor compute capability
        (63, 4, [336, 388]),                             // multiprocessors: few, so that grids are small
        (65, 0, [784, 672]),                             // kernels reach pageable memory
        (67, pci_bus(device), [368, 584]),               // PCI bus
        (68, 0, [372, 588]),                             // PCI device
        (69, 0, [364, 592]),                             // PCI domain
        (71, 65536, [272, 304]),                         // registers in a block
        (74, MAX_SHARED_BYTES as i32, [264, 296]),       // shared memory in a block
        (78, 1, [0, 628]),                               // stream priorities
        (85, 1, [0, 604]),                               // unified addresses
        (87, 64, [276, 308]),                            // warp size
        (88, 1, [0, 744]),                               // memory pools
        (89, (SETTINGS.rocm >= 6).into(), [0, 0]),       // virtual memory management
        (10011, SETTINGS.large_bar.into(), [764, 1464]), // large BAR
        (10013, 1, [0, 0]),                              // wait-value
        (10016, 1, [0, 0]),                              // fine-grained memory
    ]
    .into_iter()
}

/// `hipDeviceProp_t`, whose two layouts differ in size.
fn properties<const BYTES: usize>(device: Device) -> [u8; BYTES] {
    let layout = usize::from(BYTES != OLD_PROPERTIES_BYTES);
    let mut properties = [0; BYTES];
    let mut put = |offsets: [usize; 2], bytes: &[u8]| {
        if offsets[layout] != 0 {
            properties[offsets[layout]..][..bytes.len()].copy_from_slice(bytes);
        }
    };
    put([0, 256], &uuid(device));
    put([256, 288], &SETTINGS.memory.to_ne_bytes());
    put([396, 1160], SETTINGS.architecture.as_bytes());
    attributes(device).for_each(|(_, value, offsets)| put(offsets, &value.to_ne_bytes()));
    properties[..NAME.len()].copy_from_slice(NAME.as_bytes());
    properties
}

api! { Runtime:
    fn hipDeviceGetAttribute(out: Out<i32>, which: i32, ordinal: i32) {
        const HDP_FLUSH_REGISTERS: [i32; 2] = [10005, 10006];
        let device = Device::new(ordinal)?;
        if HDP_FLUSH_REGISTERS.contains(&which) {
            // HIP stores a whole pointer through the `int *`; null means that there is no such register.
            return out.cast().set(0_usize);
        }
        out.set(attributes(device).find(|&(number, ..)| number == which).ok_or(Error::INVALID_VALUE)?.1)
    }

    fn hipGetDeviceProperties(out: Out<[u8; OLD_PROPERTIES_BYTES]>, ordinal: i32) {
        out.set(properties(Device::new(ordinal)?))
    }

    fn hipGetDevicePropertiesR0600(out: Out<[u8; 1472]>, ordinal: i32) {
        out.set(properties(Device::new(ordinal)?))
    }

    fn hipDeviceGetName(out: Out<u8>, capacity: i32, ordinal: i32) {
        Device::new(ordinal)?;
        out.set_text(NAME, capacity)
    }

    fn hipDeviceGetPCIBusId(out: Out<u8>, capacity: i32, ordinal: i32) {
        let address = pci_address(Device::new(ordinal)?);
        out.set_text(&address, capacity)?;
        require(capacity as usize > address.len(), Error::INVALID_VALUE)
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
