import os

# torch_xla's CPU runtime. Its mode (SPMD or not) is fixed for a process, so XLA runs on ranks.
os.environ.update(PJRT_DEVICE="CPU", CPU_NUM_DEVICES="1")
