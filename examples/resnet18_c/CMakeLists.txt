cmake_minimum_required(VERSION 3.16)
project(resnet18 C)

set(CMAKE_C_STANDARD 11)
find_package(OpenCL REQUIRED)
find_program(OPKILN opkiln REQUIRED)

# A project may instead commit the two files, and then needs no Python to build.
set(generated ${CMAKE_CURRENT_BINARY_DIR}/generated)
add_custom_command(
    OUTPUT ${generated}/opkiln.c ${generated}/opkiln.h
    COMMAND ${OPKILN} gen --host c ${CMAKE_CURRENT_SOURCE_DIR}/layers.op -o ${generated}
    DEPENDS layers.op
    VERBATIM
)

add_executable(resnet18 main.c ${generated}/opkiln.c ${generated}/opkiln.h)
target_include_directories(resnet18 PRIVATE ${generated})
target_link_libraries(resnet18 PRIVATE OpenCL::OpenCL $<$<BOOL:${UNIX}>:m>)
