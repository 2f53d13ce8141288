"""Writing GGUF files with the gguf package."""

import gguf
from gguf import GGMLQuantizationType as Type


def write(path, architecture, metadata, tensors=(), **options):
    """Each tensor is a name, a type and its data. Keys that are None are left out."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in metadata.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, kind, data in tensors:
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def rewritten(source, path, changes=None, kind=None, without=(), extra=(), only="", **options):
    """A copy with other metadata, other tensors, or its matrices in another type."""
    reader, tensors = gguf.GGUFReader(source), list(extra)
    metadata = {key: field.contents() for key, field in reader.fields.items() if key[:4] != "GGUF"}
    metadata |= changes or {}
    for tensor in reader.tensors:
        stored, data = tensor.tensor_type, tensor.data
        if kind and stored != Type.F32 and only in tensor.name:
            stored, data = Type[kind], gguf.quantize(gguf.dequantize(data, stored), Type[kind])
        if tensor.name not in without:
            tensors.append((tensor.name, stored, data))
    return write(path, metadata.pop("general.architecture"), metadata, tensors, **options)
