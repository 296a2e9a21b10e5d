// Embeds the image that nvcc made of cuda_kernels.cu.
asm(R"(
  .pushsection .rodata
  .balign 16
  .globl nanhound_cuda_image
  .hidden nanhound_cuda_image
nanhound_cuda_image:
  .incbin "cuda_kernels.fatbin"
  .popsection
)");
