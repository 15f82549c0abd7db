/* Moves the code that a container's start does not run out from between the code that it does.
 * The kernel maps 64 KiB around each page that is touched, so this saves a hook resident memory. */
SECTIONS {
    .text.cold : {
        *(.text.*clap* .text.*similar* .text.*jsonc_parser* .text.*toml_edit* .text.*prost* .text.*walkdir*
          .text.*gimli* .text.*addr2line* .text.*rustc_demangle* .text.*backtrace* .text.*miniz_oxide*
          .text.*indexmap* .text.*mpmc* .text.*serde_json*value*
          .text.*gpuhook*install* .text.*gpuhook*doctor* .text.*gpuhook*processes* .text.*gpuhook*deliver*nri*
          .text.*gpuhook*cli*explain* .text.*gpuhook*cli*inspect* .text.*gpuhook*cli*targets* .text.*gpuhook*cli*output*)
    }
} INSERT AFTER .text;
