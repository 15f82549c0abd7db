//! Finds functions in the loaded objects, without `dlsym`, which this library replaces.

use core::ffi::{CStr, c_char, c_int, c_void};
use core::slice;

use crate::libc::{self, PhdrInfo, ProgramHeader};

const AT_PHDR: u64 = 3;
const AT_PHNUM: u64 = 5;
const PT_DYNAMIC: u32 = 2;
const PT_PHDR: u32 = 6;
const DT_HASH: usize = 4;
const DT_STRTAB: usize = 5;
const DT_SYMTAB: usize = 6;
const DT_DEBUG: usize = 21;
const DT_GNU_HASH: usize = 0x6fff_fef5;
const STT_FUNC: u8 = 2;

unsafe extern "C" {
    /// The linker's name for this library's dynamic section.
    static _DYNAMIC: [usize; 2];
}

/// A loaded object, in the layout of the loader's `struct link_map`.
#[repr(C)]
pub struct Object {
    base: usize,
    pub path: *const c_char,
    dynamic: *const [usize; 2],
    next: *const Object,
}

#[repr(C)]
struct Symbol {
    name: u32,
    info: u8,
    _other: u8,
    section: u16,
    value: usize,
    _size: usize,
}

/// The first answer for any object, in load order. No object can be unloaded meanwhile.
pub fn find<T>(mut ask: impl FnMut(&Object) -> Option<T>) -> Option<T> {
    type Visit<'a> = &'a mut dyn FnMut(&Object) -> bool;
    extern "C" fn visit(info: &PhdrInfo, _: usize, data: *mut c_void) -> c_int {
        // SAFETY: the loader describes a mapped object, and `data` is the `Visit` below.
        let (headers, visit) =
            unsafe { (slice::from_raw_parts(info.headers, info.count.into()), &mut *data.cast::<Visit>()) };
        Object::new(info.base, info.name, headers).is_some_and(|object| visit(&object)).into()
    }
    let mut answer = None;
    let mut data: Visit = &mut |object| {
        answer = ask(object);
        answer.is_some()
    };
    // SAFETY: `visit` takes `data` as what it is, and only during the call.
    unsafe { libc::dl_iterate_phdr(visit, (&raw mut data).cast()) };
    answer
}

/// As `dlsym(RTLD_NEXT, name)`, but it also sees objects that were opened `RTLD_LOCAL`.
pub fn next_definition(name: &CStr) -> Option<usize> {
    find(after_this_library(name))
}

/// As [`next_definition`], among the objects up to libc, which stay loaded and so need no lock.
///
/// A sanitizer calls `dlsym` to set up its own `dl_iterate_phdr`, which crashes until then.
pub fn early_definition(name: &CStr) -> Option<usize> {
    let headers = libc::getauxval(AT_PHDR) as *const ProgramHeader;
    // SAFETY: the kernel names the program's headers, which stay mapped.
    let headers = unsafe { slice::from_raw_parts(headers, libc::getauxval(AT_PHNUM)) };
    let base = (headers.as_ptr() as usize).wrapping_sub(headers.iter().find(|header| header.kind == PT_PHDR)?.address);
    let debug = Object::new(base, core::ptr::null(), headers)?.entry(DT_DEBUG).filter(|&address| address != 0)?;
    let mut ask = after_this_library(name);
    // SAFETY: the second word of `struct r_debug` starts the loader's list of objects.
    let mut object = unsafe { &**(debug as *const *const Object).add(1) };
    loop {
        if let Some(address) = ask(object) {
            return Some(address);
        }
        if object.function(c"__libc_start_main").is_some() {
            return None;
        }
        // SAFETY: the list goes on at least to libc.
        object = unsafe { object.next.as_ref() }?;
    }
}

fn after_this_library(name: &CStr) -> impl FnMut(&Object) -> Option<usize> {
    let mut passed = false;
    move |object| {
        let found = if passed { object.function(name) } else { None };
        passed |= object.is_this_library();
        found
    }
}

/// Whether a terminated string is `name`. A loop, since sanitizers replace `strcmp` too.
///
/// # Safety
/// `text` must be a terminated string.
pub unsafe fn is_named(text: *const c_char, name: &CStr) -> bool {
    // SAFETY: the comparison ends at the first difference or at both terminators.
    name.to_bytes_with_nul().iter().enumerate().all(|(at, &byte)| unsafe { *text.cast::<u8>().add(at) } == byte)
}

impl Object {
    fn new(base: usize, path: *const c_char, headers: &[ProgramHeader]) -> Option<Self> {
        let dynamic = base.wrapping_add(headers.iter().find(|header| header.kind == PT_DYNAMIC)?.address);
        Some(Self { base, path, dynamic: dynamic as _, next: core::ptr::null() })
    }

    pub fn is_this_library(&self) -> bool {
        self.dynamic == &raw const _DYNAMIC
    }

    fn entry(&self, tag: usize) -> Option<usize> {
        // SAFETY: a dynamic section ends with a zero tag.
        let entries = (0..).map(|index| unsafe { *self.dynamic.add(index) });
        entries.take_while(|entry| entry[0] != 0).find(|entry| entry[0] == tag).map(|entry| entry[1])
    }

    /// glibc adds the base to these entries in place. musl does not, nor does anyone for the vDSO.
    fn table<T>(&self, tag: usize) -> Option<*const T> {
        self.entry(tag).map(|address| if address < self.base { address.wrapping_add(self.base) } else { address } as _)
    }

    /// The address of a function that this object defines.
    pub fn function(&self, name: &CStr) -> Option<usize> {
        let (symbols, strings) = (self.table::<Symbol>(DT_SYMTAB)?, self.table::<c_char>(DT_STRTAB)?);
        let defined = |index: usize| {
            // SAFETY: hash tables hold indices of symbols, and symbols the offsets of their names.
            let (symbol, named) = unsafe {
                let symbol = &*symbols.add(index);
                (symbol, is_named(strings.add(symbol.name as usize), name))
            };
            (named && symbol.section != 0 && symbol.info & 0xf == STT_FUNC)
                .then(|| self.base.wrapping_add(symbol.value))
        };
        // SAFETY: only for words inside the hash tables, which the loader itself has followed.
        let word = |table: *const u32, index: usize| unsafe { *table.add(index) } as usize;
        let Some(table) = self.table(DT_GNU_HASH) else {
            // The old table's second word is the number of symbols.
            return (0..word(self.table(DT_HASH)?, 1)).find_map(defined);
        };
        let (buckets, first, start) = (word(table, 0), word(table, 1), 4 + 2 * word(table, 2));
        let hash = name.to_bytes().iter().fold(5381u32, |hash, &byte| hash.wrapping_mul(33).wrapping_add(byte.into()));
        let mut index = word(table, start + (hash as usize).checked_rem(buckets)?);
        while index != 0 && index >= first {
            let found = defined(index);
            if found.is_some() || word(table, start + buckets + index - first) & 1 != 0 {
                return found;
            }
            index += 1;
        }
        None
    }
}
