def declare_resolution(server_args, source, **fields):
    server_args.declared = (source, fields)
