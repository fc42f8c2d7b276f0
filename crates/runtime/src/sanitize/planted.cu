extern "C" __global__ void planted_write(unsigned *buffer, unsigned index, unsigned value) {
    buffer[index] = value;
}
