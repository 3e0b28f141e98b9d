// Appends to a file every frame that passes through this network namespace, until it is killed.
// Tests run it on the hosts of a Network.
//
//   test_capture FILE
#include <arpa/inet.h>
#include <linux/if_ether.h>
#include <sys/socket.h>

#include <cstdlib>
#include <fstream>
#include <iostream>
#include <vector>

int main(int argc, char** argv) {
  const int tap = socket(AF_PACKET, SOCK_RAW, htons(ETH_P_ALL));
  if (argc != 2 || tap < 0) return EXIT_FAILURE;
  const int room = 8 << 20;
  setsockopt(tap, SOL_SOCKET, SO_RCVBUF, &room, sizeof room);
  std::ofstream file(argv[1], std::ios::binary);
  std::cout << "capturing\n" << std::flush;
  std::vector<char> frame(size_t{1} << 17);
  for (ssize_t size = 0; (size = recv(tap, frame.data(), frame.size(), 0)) >= 0;) {
    file.write(frame.data(), size).flush();
  }
  return EXIT_FAILURE;
}
