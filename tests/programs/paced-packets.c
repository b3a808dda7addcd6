// Keeps an idle CPU busy with soft interrupts. It queues small packets on a loopback connection, and sleeps while a
// timer of the kernel sends them one by one.
#include <linux/sockios.h>
#include <netinet/in.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include "pace.h"

enum { PACKETS = 2000, PACKET_BYTES = 100, PACKETS_PER_SECOND = 2000, BUFFER_BYTES = 16 << 20 };

static void set(int socket, int option, int value) {
    CHECK(setsockopt(socket, SOL_SOCKET, option, &value, sizeof value) == 0);
}

int main(void) {
    int listener = socket(AF_INET, SOCK_STREAM, 0), sender = socket(AF_INET, SOCK_STREAM, 0);
    set(listener, SO_RCVBUFFORCE, BUFFER_BYTES);
    set(sender, SO_SNDBUFFORCE, BUFFER_BYTES);
    set(sender, SO_MAX_PACING_RATE, PACKETS_PER_SECOND * PACKET_BYTES);
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    socklen_t length = sizeof address;
    CHECK(bind(listener, (struct sockaddr *)&address, length) == 0 && listen(listener, 1) == 0);
    CHECK(getsockname(listener, (struct sockaddr *)&address, &length) == 0);
    CHECK(connect(sender, (struct sockaddr *)&address, length) == 0 && accept(listener, NULL, NULL) >= 0);

    gate("ready\n", 6);
    static char packet[PACKET_BYTES];
    // The flag keeps the kernel from joining them into larger ones.
    for (int sent = 0; sent < PACKETS; sent++) CHECK(send(sender, packet, sizeof packet, MSG_EOR) == sizeof packet);
    for (int queued = 1; queued > 0; usleep(100000)) CHECK(ioctl(sender, SIOCOUTQ, &queued) == 0);
    gate("done\n", 5);
}
