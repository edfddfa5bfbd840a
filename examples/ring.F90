! Passes a device array round a ring of ranks. With OpenACC, OpenMP, CUDA Fortran or hipfort, pass theirs in the same way.
!
!   mpifort ring.F90 -o ring -lamdhip64         or: -DUSE_CUDA -lcudart
!   ferry run -n 2 ./ring
#ifdef USE_CUDA
#define MALLOC "cudaMalloc"
#define MEMCPY "cudaMemcpy"
#else
#define MALLOC "hipMalloc"
#define MEMCPY "hipMemcpy"
#endif
program ring
    use, intrinsic :: iso_c_binding
    use mpi_f08
    implicit none
    interface
        integer(c_int) function gpu_malloc(memory, bytes) bind(c, name=MALLOC)
            import
            type(c_ptr) :: memory
            integer(c_size_t), value :: bytes
        end function
        integer(c_int) function gpu_memcpy(to, from, bytes, direction) bind(c, name=MEMCPY)
            import
            type(c_ptr), value :: to, from
            integer(c_size_t), value :: bytes
            integer(c_int), value :: direction
        end function
    end interface
    integer, parameter :: n = 2**17, to_device = 1, to_host = 2
    real(c_double), target, save :: host(n, 2)
    ! An array that is not known to be contiguous may be copied by the CPU on its way into the call.
    real(c_double), pointer, contiguous :: device(:, :)
    type(c_ptr) :: memory
    integer :: rank, ranks

    call MPI_Init()
    call MPI_Comm_rank(MPI_COMM_WORLD, rank)
    call MPI_Comm_size(MPI_COMM_WORLD, ranks)
    host = rank
    if (gpu_malloc(memory, c_sizeof(host)) /= 0) error stop "no device memory"
    if (gpu_memcpy(memory, c_loc(host), c_sizeof(host), to_device) /= 0) error stop "the upload failed"
    call c_f_pointer(memory, device, shape(host))

    call MPI_Sendrecv(device(:, 1), n, MPI_DOUBLE_PRECISION, modulo(rank + 1, ranks), 0, &
                      device(:, 2), n, MPI_DOUBLE_PRECISION, modulo(rank - 1, ranks), 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE)

    if (gpu_memcpy(c_loc(host), memory, c_sizeof(host), to_host) /= 0) error stop "the download failed"
    if (any(nint(host(:, 2)) /= modulo(rank - 1, ranks))) error stop "wrong data"
    if (rank == 0) print "(a)", "the ring is right"
    call MPI_Finalize()
end program
