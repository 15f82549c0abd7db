//! Reading numbers and names out of bytes.

use core::ffi::{CStr, c_char};

pub fn number(digits: &[u8], radix: u32) -> Option<u64> {
    digits.first()?;
    digits.iter().try_fold(0u64, |sum, &digit| {
        sum.checked_mul(radix.into())?.checked_add(char::from(digit).to_digit(radix)?.into())
    })
}

pub fn split_once(text: &[u8], separator: u8) -> Option<(&[u8], &[u8])> {
    let at = text.iter().position(|&byte| byte == separator)?;
    Some((text.get(..at)?, text.get(at + 1..)?))
}

pub fn words(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty())
}

/// A buffer's content up to its first NUL.
pub fn until_nul(buffer: &[u8]) -> &[u8] {
    split_once(buffer, 0).map_or(buffer, |(text, _)| text)
}

/// # Safety
/// `string` is null, or ends in NUL and outlives the result.
pub unsafe fn from_c<'a>(string: *const c_char) -> &'a [u8] {
    // SAFETY: the caller vouches for it.
    if string.is_null() { &[] } else { unsafe { CStr::from_ptr(string) }.to_bytes() }
}
