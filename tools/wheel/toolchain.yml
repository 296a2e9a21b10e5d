# What the wheel is built with, so that it runs on systems as old as torch's own wheels do: manylinux_2_28.
channels: [conda-forge]
dependencies:
  - sysroot_linux-64 =2.28
  # From GCC 13 on, <iostream> needs a newer libstdc++ at run time.
  - gxx_linux-64 =12.4
  # The last build that needs nothing newer of libstdc++ than those systems have.
  - libprotobuf =3.20.1=h6239696_0
  - libabseil-static =20220623.0
  - cli11 =2.3.2
  - nlohmann_json =3.11.2
  - utfcpp =3.2.1
  - xxhash
  # The oldest that knows sm_120. The drivers of CUDA 12 and 13 both load what it makes.
  - cuda-nvcc-tools =12.8
  - cuda-nvcc-impl =12.8
  - cuda-cudart-dev =12.8
  - cuda-cupti-dev =12.8
