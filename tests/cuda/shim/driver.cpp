// Stands in for libcuda. The bindings find every other function through this one, and ../driver.py
// answers it.

extern "C" {
void* (*shim_find)(const char* name);

int cuGetProcAddress_v2(const char* name, void** function, int, unsigned long long, int* status) {
    *function = shim_find(name);
    if (status) *status = !*function;
    return 0;
}
}
