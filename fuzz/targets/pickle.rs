//! The pickle of an `adapter_model.bin`, inside a zip whose checksums are right, and as the
//! rest of a file in the legacy format.

#![no_main]

use std::io::Write;

libfuzzer_sys::fuzz_target!(|pickle: &[u8]| {
    let mut file = Vec::new();
    let mut archive = rawzip::ZipArchiveWriter::new(&mut file);
    for (name, data) in [("a/data.pkl", pickle), ("a/data/0", &[60; 96]), ("a/data/1", &[60; 96])] {
        let (mut entry, config) = archive.new_file(name).start().unwrap();
        let mut writer = config.wrap(&mut entry);
        writer.write_all(data).unwrap();
        let (_, descriptor) = writer.finish().unwrap();
        entry.finish(descriptor).unwrap();
    }
    archive.finish().unwrap();
    lorafuse_fuzz::open(&file, None);
    let legacy = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19.N.N.";
    lorafuse_fuzz::open(&[legacy, pickle].concat(), None);
});
