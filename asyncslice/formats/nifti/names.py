from asyncslice.formats.names import pair_files as pair_files
