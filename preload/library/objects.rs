//! The ELF objects loaded in this process, and their symbols.
//!
//! `dlsym` will not do: older glibc has it in a library that may not be loaded, and `RTLD_NEXT`
//! misses a runtime that was loaded `RTLD_LOCAL`, as Python loads them.

use core::ffi::{c_char, c_int, c_void};
use core::slice;
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::text;

const PT_LOAD: u32 = 1;
const PT_DYNAMIC: u32 = 2;
const DT_NEEDED: u64 = 1;
const DT_HASH: u64 = 4;
const DT_STRTAB: u64 = 5;
const DT_SYMTAB: u64 = 6;
const DT_SONAME: u64 = 14;
const DT_GNU_HASH: u64 = 0x6fff_fef5;
const DT_VERSYM: u64 = 0x6fff_fff0;
const STT_FUNC: u8 = 2;
const HIDDEN_VERSION: u16 = 0x8000;

/// The start of `struct dl_phdr_info`. Its pointers hold for as long as the object is loaded.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Object {
    base: usize,
    pub path: *const c_char,
    segments: *const Segment,
    segment_count: u16,
}

#[repr(C)]
struct Segment {
    kind: u32,
    _flags: u32,
    _offset: u64,
    address: usize,
    _physical: u64,
    _file_size: u64,
    size: usize,
    _alignment: u64,
}

#[repr(C)]
struct Symbol {
    name: u32,
    info: u8,
    _other: u8,
    section: u16,
    address: usize,
    _size: u64,
}

type Visitor<'a> = &'a mut dyn FnMut(&Object) -> bool;

unsafe extern "C" {
    fn dl_iterate_phdr(visit: unsafe extern "C" fn(&Object, usize, *mut c_void) -> c_int, data: *mut c_void) -> c_int;
}

/// The first object, in load order, that `wanted` accepts. The loader's lock is held meanwhile.
pub fn find(mut wanted: impl FnMut(&Object) -> bool) -> Option<Object> {
    unsafe extern "C" fn visit(object: &Object, _size: usize, visitor: *mut c_void) -> c_int {
        // SAFETY: `find` passes a pointer to its visitor.
        unsafe { (*visitor.cast::<Visitor>())(object) }.into()
    }
    let mut found = None;
    let mut visitor: Visitor = &mut |object| {
        found = wanted(object).then_some(*object);
        found.is_some()
    };
    // SAFETY: the visitor outlives the call.
    unsafe { dl_iterate_phdr(visit, (&raw mut visitor).cast()) };
    found
}

static AT_STARTUP: AtomicUsize = AtomicUsize::new(0);

pub fn note_startup() {
    let mut count = 0;
    find(|_| {
        count += 1;
        false
    });
    AT_STARTUP.store(count, Relaxed);
}

/// Whether the object at this place in load order came with the program, and so is never unloaded.
pub fn came_at_startup(place: usize) -> bool {
    let count = AT_STARTUP.load(Relaxed);
    count == 0 || place < count
}

pub fn own_path() -> Option<&'static [u8]> {
    // SAFETY: the loader keeps the path of this library, which is never unloaded.
    find(Object::is_this_library).map(|object| unsafe { text::from_c(object.path) })
}

impl Object {
    fn segments(&self) -> &[Segment] {
        // SAFETY: the loader gives the table and its length.
        unsafe { slice::from_raw_parts(self.segments, self.segment_count.into()) }
    }

    pub fn contains(&self, address: usize) -> bool {
        let address = address.wrapping_sub(self.base);
        self.segments()
            .iter()
            .any(|segment| segment.kind == PT_LOAD && address.wrapping_sub(segment.address) < segment.size)
    }

    pub fn is_this_library(&self) -> bool {
        self.contains(&raw const AT_STARTUP as usize)
    }

    /// The values of one tag in the dynamic section.
    fn dynamic(&self, tag: u64) -> impl Iterator<Item = usize> {
        let section = self.segments().iter().find(|segment| segment.kind == PT_DYNAMIC);
        let entries: &[[u64; 2]] = section.map_or(&[], |section| {
            // SAFETY: the segment is mapped, and holds pairs of a tag and a value.
            unsafe { slice::from_raw_parts(self.base.wrapping_add(section.address) as *const _, section.size / 16) }
        });
        entries
            .iter()
            .take_while(|entry| entry[0] != 0)
            .filter(move |entry| entry[0] == tag)
            .map(|entry| entry[1] as usize)
    }

    /// glibc turns the offsets in most dynamic sections into addresses; musl does not.
    fn table<T>(&self, tag: u64) -> Option<*const T> {
        let value = self.dynamic(tag).next()?;
        let address = if self.contains(value) { value } else { self.base.wrapping_add(value) };
        self.contains(address).then_some(address as *const T)
    }

    fn string(&self, offset: usize) -> &[u8] {
        // SAFETY: the offset is one that the object gives into its own string table.
        self.table::<c_char>(DT_STRTAB).map_or(&[], |strings| unsafe { text::from_c(strings.add(offset)) })
    }

    /// The name that other objects link it by.
    pub fn name(&self) -> &[u8] {
        // SAFETY: the loader keeps the path with the object.
        let file = || unsafe { text::from_c(self.path) }.rsplit(|&byte| byte == b'/').next().unwrap_or_default();
        self.dynamic(DT_SONAME).next().map_or_else(file, |offset| self.string(offset))
    }

    pub fn links(&self, other: &Self) -> bool {
        self.dynamic(DT_NEEDED).any(|offset| self.string(offset) == other.name())
    }

    /// The address of a function that the object defines, in its default version.
    pub fn function(&self, name: &[u8]) -> Option<usize> {
        let (symbols, versions) = (self.table::<Symbol>(DT_SYMTAB)?, self.table::<u16>(DT_VERSYM));
        let candidate = |index: usize| {
            // SAFETY: the index comes from the object's hash table, which covers both of these tables.
            let (symbol, version) =
                unsafe { (&*symbols.add(index), versions.map_or(0, |versions| *versions.add(index))) };
            let defined = symbol.section != 0 && symbol.info & 0xf == STT_FUNC && version & HIDDEN_VERSION == 0;
            (defined && self.string(symbol.name as usize) == name).then(|| self.base.wrapping_add(symbol.address))
        };
        // SAFETY: these are the layouts of the two hash tables, on which the loader relies as well.
        unsafe {
            let Some(table) = self.table::<u32>(DT_GNU_HASH) else {
                let symbol_count = *self.table::<u32>(DT_HASH)?.add(1);
                return (0..symbol_count as usize).find_map(candidate);
            };
            let [bucket_count, first_hashed, filter_words] = table.cast::<[u32; 3]>().read().map(|word| word as usize);
            let buckets = table.add(4 + 2 * filter_words);
            let hash = name.iter().fold(5381u32, |hash, &byte| hash.wrapping_mul(33).wrapping_add(byte.into()));
            let mut index = *buckets.add((hash as usize).checked_rem(bucket_count)?) as usize;
            while index != 0 {
                let link = *buckets.add(bucket_count + index.checked_sub(first_hashed)?);
                if let Some(address) = (link | 1 == hash | 1).then(|| candidate(index)).flatten() {
                    return Some(address);
                }
                index = if link & 1 == 0 { index + 1 } else { 0 };
            }
            None
        }
    }
}
