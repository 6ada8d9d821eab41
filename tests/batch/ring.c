/* Two ranks swap a buffer that is too large to be sent eagerly, so that one must read the other's memory. */
#include <mpi.h>
#include <stdio.h>

enum { COUNT = 1 << 20 };
static int mine[COUNT], theirs[COUNT];

int main(int argc, char **argv) {
    int rank, right = 0;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    int peer = 1 - rank;
    for (int i = 0; i < COUNT; i++)
        mine[i] = 2 * i + rank;
    MPI_Sendrecv(mine, COUNT, MPI_INT, peer, 0, theirs, COUNT, MPI_INT, peer, 0, MPI_COMM_WORLD,
                 MPI_STATUS_IGNORE);
    for (int i = 0; i < COUNT; i++)
        right += theirs[i] == 2 * i + peer;
    printf("rank %d got %d\n", rank, right);
    return MPI_Finalize();
}
